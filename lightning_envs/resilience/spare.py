"""A spare save waits in rank 0's memory, and is written only if training breaks off or stands still."""

import threading
import time
from collections import deque

# A standstill must be told early: a launcher kills the other ranks about 30 s after one has died.
_FEWEST_SECONDS = 2.0
_LONGEST_GAPS = 2
_GAPS_KEPT = 32


class Stride:
    """The times between the last boundaries."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._gaps = deque([0.0], _GAPS_KEPT)

    def note_boundary(self) -> None:
        before, self._last = self._last, time.monotonic()
        self._gaps.append(self._last - before)

    def seconds_to_a_standstill(self) -> float:
        return self._last + _FEWEST_SECONDS + _LONGEST_GAPS * max(self._gaps.copy()) - time.monotonic()


class Spare:
    def __init__(self, stride: Stride) -> None:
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

    def turns_out_needed(self) -> bool:
        """Block until that is decided."""
        while not self._decided.wait(min(self._stride.seconds_to_a_standstill(), _FEWEST_SECONDS)):
            if self._stride.seconds_to_a_standstill() <= 0:
                self.decide(is_needed=True)
        return self.is_needed
