"""Keep DataLoader workers alive through Slurm's signals, which reach every process of a step.

They start with the signals blocked, and unblock them once they have handlers. A program that a worker starts then has
neither the mask nor the handlers.
"""

import contextlib
import functools
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing import forkserver, resource_tracker
from typing import Any

from lightning_envs.resilience import torch_internals
from lightning_envs.resilience.signals import Signals, blocked
from lightning_envs.resilience.watchdog import stacks


def protect(current: Callable[[], Signals]) -> None:
    torch_internals.around_worker_starts(lambda start_workers: _protecting(start_workers, current))


def _protecting(start_workers: Callable[[Any], Any], current: Callable[[], Signals]) -> Callable[[Any], Any]:
    @functools.wraps(start_workers)
    def wrapper(loader: Any) -> Any:
        own_init, signals = loader.worker_init_fn, current()
        if not loader.num_workers or isinstance(own_init, _WorkerInit):
            return start_workers(loader)
        method = (loader.multiprocessing_context or multiprocessing).get_start_method()
        # A forked worker dumps its stack as its rank does.
        stack_file = signals.stack_file if method != "fork" else None
        if not signals.protects_workers:
            with _initialising(loader, _WorkerInit(own_init, set(), stack_file) if stack_file else own_init):
                return start_workers(loader)
        numbers = {*signals.armed, *signals.expected, *signals.held_back, signal.SIGTERM}
        if method != "fork":
            # Starting it unblocks SIGTERM.
            with blocked(numbers):
                resource_tracker.ensure_running()
        server = _own_fork_server(signals) if method == "forkserver" else contextlib.nullcontext()
        with _initialising(loader, _WorkerInit(own_init, numbers, stack_file)), blocked(numbers), server:
            iterator = start_workers(loader)
        torch_internals.terminate_workers_by_sigkill(iterator)
        return iterator

    return wrapper


@contextlib.contextmanager
def _initialising(loader: Any, init: Callable[[int], None] | None) -> Iterator[None]:
    own_init, loader.worker_init_fn = loader.worker_init_fn, init
    try:
        yield
    finally:
        loader.worker_init_fn = own_init


@contextlib.contextmanager
def _own_fork_server(signals: Signals) -> Iterator[None]:
    """The workers' server must outlive the signals too, and would pass its mask on to the script's own pools."""
    module: Any = forkserver
    if signals.fork_server is None:
        signals.fork_server = forkserver.ForkServer()
    signals.fork_server.set_forkserver_preload(module._forkserver._preload_modules)
    connect, module.connect_to_new_process = module.connect_to_new_process, signals.fork_server.connect_to_new_process
    try:
        yield
    finally:
        module.connect_to_new_process = connect


@dataclass
class _WorkerInit:
    own_init: Callable[[int], None] | None
    numbers: set[int]
    stack_file: str | None

    def __call__(self, worker_id: int) -> None:
        for number in self.numbers:
            # Unlike SIG_IGN, a handler does not outlive `exec`.
            signal.signal(number, _carry_on)
            signal.siginterrupt(number, False)
        os.register_at_fork(after_in_child=self._restore_defaults)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self.numbers)
        if self.stack_file is not None:
            with contextlib.suppress(OSError):
                stacks.dump_on_request(self.stack_file)
        if self.own_init is not None:
            self.own_init(worker_id)

    def _restore_defaults(self) -> None:
        for number in self.numbers:
            if signal.getsignal(number) is _carry_on:
                signal.signal(number, signal.SIG_DFL)


def _carry_on(number: int, frame: object) -> None:
    pass
