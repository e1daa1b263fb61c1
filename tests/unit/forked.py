"""Ranks as forked processes on loopback."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import lightning_envs as envs
from lightning_envs.core.deadline import Deadline
from lightning_envs.session import session
from tests.unit.environs import enter

FORK = multiprocessing.get_context("fork")


class Rank:
    """A process that calls `work`. Its outcome is the value, the exception as text, or the signal that ended it."""

    def __init__(self, work, environ):
        self._results, sending = FORK.Pipe(duplex=False)
        self.process = FORK.Process(target=self._run, args=(work, environ, sending), daemon=True)
        self.process.start()
        sending.close()

    @staticmethod
    def _run(work, environ, sending):
        enter({"LIGHTNING_ENVS_TIMEOUT": "30", **environ})
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            sending.send(work())
        except BaseException as error:
            sending.send(f"{type(error).__name__}: {error}")
            # A forked process runs no exit handlers.
            session().relay._send(os.getpid())

    def outcome(self, seconds=60):
        try:
            assert self._results.poll(seconds), "it hangs"
            return self._results.recv()
        except EOFError:
            self.process.join(10)
            return signal.Signals(-self.process.exitcode)


def run(work, environs):
    return [rank.outcome() for rank in [Rank(work, environ) for environ in environs]]


def meet():
    return session().meet(envs.current(), Deadline.start())


def layout():
    launch = meet().launch
    return launch.node_rank, launch.num_nodes, launch.local_world_size, launch.even


def wait_for(name):
    deadline = Deadline(30)
    while not Path(name).exists():
        assert not deadline.passed, f"{name} never came"
        time.sleep(0.01)
