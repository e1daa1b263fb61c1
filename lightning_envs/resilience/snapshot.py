"""`torch.save` in two halves, so that training can go on during the second.

Lightning's AsyncCheckpointIO copies only tensors, on their own device, and does not say when a file is whole. Nor would
a deep copy do: it runs the script's `__setstate__` and `__del__` in the live process.
"""

from typing import IO, Any

from lightning_envs.resilience import torch_internals


class Snapshot:
    """The records of the file: the pickle, and a copy of each storage in the host's memory."""

    def __init__(self, state: object) -> None:
        self._records: list[tuple[str, Any, int]] = []
        torch_internals.save_records(state, self._keep)

    def write(self, file: IO[bytes]) -> None:
        with torch_internals.record_writer(file) as write:
            while self._records:
                write(*self._records.pop(0))

    def _keep(self, name: str, content: Any, size: int) -> None:
        self._records.append((name, content if isinstance(content, str | bytes) else content.clone(), size))
