"""Let rank 0 hold the rendezvous in the background, for a call that it can answer by itself."""

import atexit
import contextlib
import os
import time
from collections.abc import Callable

from lightning_envs.core import program
from lightning_envs.core.deadline import Background, Deadline, timeout_seconds
from lightning_envs.core.errors import LaunchError, LaunchTimeout

# If all ranks made the call, they are nearly always there by then, and nothing is left running.
_SECONDS_IN_THE_FOREGROUND = 2.0
# How long a script that never needed the other ranks waits for them at its exit, in case they need it.
_SECONDS_AT_EXIT = 20.0


class _Unhurried(Deadline):
    """Does not run until someone waits."""

    _is_running = False

    def run(self, seconds: float) -> None:
        self.seconds, self._start, self._is_running = seconds, time.monotonic(), True

    @property
    def elapsed(self) -> float:
        return super().elapsed if self._is_running else 0.0

    def pause(self, longest: float) -> None:
        time.sleep(min(max(0.02, longest), self.left))


class EarlyRendezvous:
    def __init__(self, hold: Callable[[Deadline], object]) -> None:
        self._deadline = _Unhurried(timeout_seconds())
        self._holding = Background(lambda: hold(self._deadline))
        self.pid = os.getpid()
        atexit.register(self._linger)

    def is_over_soon(self) -> bool:
        return self._holding.wait(_SECONDS_IN_THE_FOREGROUND)

    def join(self, seconds: float) -> None:
        """Raises what the rendezvous raised."""
        atexit.unregister(self._linger)
        self._deadline.run(seconds)
        if not self._holding.wait(seconds + _SECONDS_IN_THE_FOREGROUND):
            raise LaunchTimeout(f"The other ranks did not reach the rendezvous within {seconds:g} s.")
        self._holding.result()

    def _linger(self) -> None:
        if os.getpid() == self.pid:
            with contextlib.suppress(LaunchError, KeyboardInterrupt):
                self.join(0 if program.failed() else min(_SECONDS_AT_EXIT, timeout_seconds()))
