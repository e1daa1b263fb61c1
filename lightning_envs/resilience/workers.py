"""Keep DataLoader workers alive through Slurm's signals, which reach every process of a step."""

import functools
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from lightning_envs.resilience import signals

_protected: set[type] = set()


def protect(cls: Any = DataLoader) -> None:
    """Cover torch's loader and every subclass that starts workers its own way, such as torchdata's."""
    if cls not in _protected and "_get_iterator" in vars(cls):
        _protected.add(cls)
        cls._get_iterator = _protecting(vars(cls)["_get_iterator"])
    for subclass in cls.__subclasses__():
        protect(subclass)


def _protecting(start_workers: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(start_workers)
    def wrapper(loader: Any) -> Any:
        own_init = loader.worker_init_fn
        if not signals.armed or not loader.num_workers or isinstance(own_init, _WorkerInit):
            return start_workers(loader)
        numbers = {*signals.armed, *signals.held_back, signal.SIGTERM}
        loader.worker_init_fn = _WorkerInit(own_init, os.getpid(), numbers)
        try:
            with signals.blocked(numbers):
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
