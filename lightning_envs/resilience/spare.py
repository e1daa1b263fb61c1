"""A spare save waits in rank 0's memory, and is written only if training breaks off or stands still."""

import contextlib
import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Iterator

from lightning_envs.core import settings

_FEWEST_SECONDS = 2.0
# A launcher kills the other ranks about 30 s after one has died, and the write takes time too.
_LONGEST_PAUSE = 15.0
# They hold the set-up, and the start of the workers.
_FIRST_GAPS = 3
_GAPS_KEPT = 32


class Stride:
    """Tells a standstill from the steps and pauses that this fit has had before."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._gaps = deque([0.0], _GAPS_KEPT)
        self._longest = 0.0
        self._before_the_watchdog = (settings.stall() or math.inf) / 2

    def note_boundary(self) -> None:
        before, self._last = self._last, time.monotonic()
        if len(self._gaps) > _FIRST_GAPS:
            self._longest = max(self._longest, self._last - before)
        self._gaps.append(self._last - before)

    def pass_over_save(self) -> None:
        self._last = time.monotonic()

    def seconds_to_a_standstill(self) -> float:
        step, pause = (_FEWEST_SECONDS + 2 * each for each in (statistics.median(self._gaps.copy()), self._longest))
        patience = min(max(step, min(pause, _LONGEST_PAUSE)), self._before_the_watchdog)
        return self._last + patience - time.monotonic()


class Spare:
    def __init__(self, stride: Stride) -> None:
        stride.pass_over_save()
        self._stride = stride
        self._lock = threading.Lock()
        self._decided = threading.Event()
        self.is_needed = False

    def decide(self, *, is_needed: bool) -> None:
        """The first word stands."""
        with self._lock:
            if not self._decided.is_set():
                self.is_needed = is_needed
                self._decided.set()

    @contextlib.contextmanager
    def undecided(self) -> Iterator[bool]:
        """Tell whether it still is, and keep it so meanwhile."""
        with self._lock:
            yield not self._decided.is_set()

    def turns_out_needed(self) -> bool:
        """Block until that is decided."""
        while not self._decided.wait(min(self._stride.seconds_to_a_standstill(), _FEWEST_SECONDS)):
            if self._stride.seconds_to_a_standstill() <= 0:
                self.decide(is_needed=True)
        return self.is_needed
