"""Keep DataLoader workers alive through Slurm's signals, which reach every process of a step."""

import functools
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_envs.resilience import torch_internals
from lightning_envs.resilience.signals import Signals, blocked


def protect(current: Callable[[], Signals]) -> None:
    torch_internals.around_worker_starts(lambda start_workers: _protecting(start_workers, current))


def _protecting(start_workers: Callable[[Any], Any], current: Callable[[], Signals]) -> Callable[[Any], Any]:
    @functools.wraps(start_workers)
    def wrapper(loader: Any) -> Any:
        own_init, signals = loader.worker_init_fn, current()
        if not signals.armed or not loader.num_workers or isinstance(own_init, _WorkerInit):
            return start_workers(loader)
        numbers = {*signals.armed, *signals.held_back, signal.SIGTERM}
        loader.worker_init_fn = _WorkerInit(own_init, os.getpid(), numbers)
        try:
            with blocked(numbers):
                return start_workers(loader)
        finally:
            loader.worker_init_fn = own_init

    return wrapper


@dataclass
class _WorkerInit:
    own_init: Callable[[int], None] | None
    parent: int
    numbers: set[int]

    def __call__(self, worker_id: int) -> None:
        # A fork server may be older than the mask.
        signal.pthread_sigmask(signal.SIG_BLOCK, self.numbers)
        threading.Thread(target=self._exit_when_parent_asks, daemon=True).start()
        if self.own_init is not None:
            self.own_init(worker_id)

    def _exit_when_parent_asks(self) -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != self.parent:
            pass
        os._exit(0)
