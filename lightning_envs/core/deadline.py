"""Every wait has a deadline, kept on the monotonic clock."""

import math
import threading
import time
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from lightning_envs.core import settings
from lightning_envs.core.errors import LaunchError

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

DEFAULT_SECONDS = 1800.0
# torch counts a store's timeout in 32-bit milliseconds, which overflow after 24 days.
LONGEST_SECONDS = 20 * 24 * 3600.0


def timeout_seconds(given: float | None = None, default: float = DEFAULT_SECONDS) -> float:
    """Choose between a `timeout=` argument, LIGHTNING_ENVS_TIMEOUT and the default, in that order."""
    if given is not None:
        if isinstance(given, bool) or not isinstance(given, int | float) or not 0 <= given < math.inf:
            raise LaunchError(f"timeout={given!r} is not valid. It must be a number of seconds, such as 600.")
        return min(given, LONGEST_SECONDS)
    return min(settings.timeout(default), LONGEST_SECONDS)


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._start = time.monotonic()

    @classmethod
    def start(cls, timeout: float | None = None, default: float = DEFAULT_SECONDS) -> "Deadline":
        return cls(timeout_seconds(timeout, default))

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return max(0.0, self.seconds - self.elapsed)

    @property
    def passed(self) -> bool:
        return self.left == 0

    def pause(self, longest: float) -> None:
        """Sleep between two polls: briefly while the wait is young, and never past the deadline."""
        time.sleep(min(max(0.0001, self.elapsed / 20), longest, self.left))


class Pending(Protocol[T_co]):
    def wait(self, seconds: float) -> bool: ...

    def result(self) -> T_co: ...


def wait_attentively(wait: Callable[[float], object], seconds: float) -> bool:
    """Python runs handlers on the main thread only, which sleeps on if another thread took the signal."""
    limit = Deadline(seconds)
    longest = 0.25 if threading.current_thread() is threading.main_thread() else LONGEST_SECONDS
    while not wait(min(limit.left, longest)):
        if limit.passed:
            return False
    return True


class Background(Generic[T]):
    """Run a call that may block inside C, so that the caller keeps its deadline and still hears signals."""

    def __init__(self, call: Callable[[], T]) -> None:
        self._call = call
        self._error: BaseException | None = None
        self._done = threading.Event()
        threading.Thread(target=self._run, name="lightning-envs", daemon=True).start()

    def _run(self) -> None:
        try:
            self._value = self._call()
        except BaseException as error:
            self._error = error
        self._done.set()

    def wait(self, seconds: float) -> bool:
        """Tell whether the call ended within `seconds`."""
        return wait_attentively(self._done.wait, seconds)

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._value
