"""`torch.save` in two halves, so that training can go on during the second.

Lightning's AsyncCheckpointIO copies only tensors, on their own device, and does not say when a file is whole. Nor would
a deep copy do: it runs the script's `__setstate__` and `__del__` in the live process.
"""

import contextlib
import mmap
import sys
from collections import defaultdict
from typing import IO, Any

import torch

from lightning_envs.resilience import torch_internals

_HUGE_PAGE = 2 * 2**20
# Python does not name it.
_MADV_WIPEONFORK = 18


class Snapshot:
    """The records of the file: the pickle, and a copy of each storage in the host's memory."""

    def __init__(self, state: object, spent: "Snapshot | None" = None) -> None:
        """Most of a copy's time goes to getting fresh memory, so that of a `spent` one is taken over."""
        self._records: list[tuple[str, Any, int]] = []
        self._unused: dict[int, list[torch.UntypedStorage]] = defaultdict(list)
        while spent is not None and spent._records:
            if isinstance(content := spent._records.pop()[1], torch.UntypedStorage):
                self._unused[content.nbytes()].append(content)
        torch_internals.save_records(state, self._keep)
        self._unused.clear()

    def write(self, file: IO[bytes]) -> None:
        with torch_internals.record_writer(file) as write:
            for record in self._records:
                write(*record)

    def _keep(self, name: str, content: Any, size: int) -> None:
        if not isinstance(content, str | bytes):
            unused = self._unused[content.nbytes()]
            content = (unused.pop() if unused else _allocate(content.nbytes())).copy_(content)
        self._records.append((name, content, size))


def _allocate(size: int) -> torch.UntypedStorage:
    if size < _HUGE_PAGE or sys.platform != "linux":
        return torch.UntypedStorage(size, device="cpu")
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Huge pages take fewer faults. And a DataLoader's forked workers would keep each page that the next copy changes.
    for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
        with contextlib.suppress(OSError):
            memory.madvise(advice)
    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
