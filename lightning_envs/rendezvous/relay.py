"""Pass one rank's `LaunchError` on to the others, at exit: until then the script may catch it and carry on."""

import atexit
import contextlib
import os
from collections.abc import Callable

from lightning_envs.core.deadline import Deadline, timeout_seconds
from lightning_envs.core.errors import LaunchError

# How long a failed process lingers, to tell ranks that have not come yet.
_LINGER_SECONDS = 10.0


class Relay:
    def __init__(self) -> None:
        self._report: Callable[[Deadline], None] | None = None

    def hold(self, report: Callable[[Deadline], None]) -> None:
        self._report = report
        # Registered anew, to run before the exit handlers that close PMI and MPI.
        atexit.unregister(self._send)
        atexit.register(self._send, os.getpid())

    def drop(self) -> None:
        self._report = None

    def _send(self, pid: int) -> None:
        if self._report is None or pid != os.getpid():
            return
        seconds = _LINGER_SECONDS
        with contextlib.suppress(LaunchError):
            seconds = min(seconds, timeout_seconds())
        with contextlib.suppress(RuntimeError, KeyboardInterrupt):
            self._report(Deadline(seconds))
