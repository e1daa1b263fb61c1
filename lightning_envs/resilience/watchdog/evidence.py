"""What a rank tells of itself when the job has stalled, or when it is asked who is slow."""

import threading
import time
from typing import Any

from lightning_envs.core.deadline import Background, Deadline
from lightning_envs.resilience import torch_internals
from lightning_envs.resilience.watchdog import stacks
from lightning_envs.resilience.watchdog.pulse import Pulse

# Without torch's record of collectives, a rank in one of these is taken to wait for the others.
_DDP_FILES = ("torch/autograd/graph.py", "torch/autograd/__init__.py", "torch/nn/parallel/distributed.py")


class Witness:
    """Several judges ask at about the same time. They share one answer, since a worker's dumps would cut each other."""

    def __init__(self, pulse: Pulse, stack_file: str | None) -> None:
        self._pulse = pulse
        self._stack_file = stack_file
        self._turn = threading.Lock()
        self._answer: dict[str, Any] = {}
        self._fresh = Deadline(0)

    def of_stall(self) -> dict[str, Any]:
        with self._turn:
            if self._fresh.passed:
                self._answer, self._fresh = _of_stall(self._pulse, self._stack_file), Deadline(1)
            return self._answer


def _of_stall(pulse: Pulse, stack_file: str | None) -> dict[str, Any]:
    stack, records, loader = stacks.of_main_thread(), _collectives(), pulse.loading
    waits = stacks.waits_for_ranks(stack)
    if pending := [each for each in records if not each["retired"]]:
        waits = f"{pending[0]['profiling_name']} of {str(pending[0].get('input_sizes', ''))[1:-1]:.60}".removesuffix(
            " of "
        )
    elif not records and stack[-1][0].endswith(_DDP_FILES):
        waits = waits or "DDP's exchange"
    evidence: dict[str, Any] = {"stack": stacks.shortened(stack), "waits": waits}
    if (worker := torch_internals.awaited_worker(loader)) is not None:
        number, pid = worker
        evidence |= {"waits": None, "worker": number, "worker_stack": stack_file and stacks.of_worker(pid, stack_file)}
    return evidence


def arrivals(most: int) -> dict[str, Any]:
    """When this rank entered its latest collectives, by names that are the same on all ranks."""
    records = [each for each in _collectives() if not each.get("is_p2p")][-most:]
    times = {
        f"{each['process_group'][0]}/{each['collective_seq_id']}": each["time_created_ns"] / 1e9 for each in records
    }
    return {"arrivals": times, "now": time.time()}


def _collectives() -> list[dict[str, Any]]:
    """A stuck driver may hold the record's lock."""
    reading = Background(torch_internals.recorded_collectives)
    return reading.result() if reading.wait(0.6) else []
