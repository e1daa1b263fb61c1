"""Whether this rank is getting anywhere. The main thread only counts; the watchdog's thread looks."""

import os
import sys
import time
from collections.abc import Callable
from typing import Any

from lightning_envs.core import processes
from lightning_envs.core.processes import Process
from lightning_envs.resilience import torch_internals
from lightning_envs.resilience.watchdog import stacks

# A longer gap between two looks was a suspension, which does not count.
_LONGEST_GAP = 1.0
# More than logging would write.
_MANY_BYTES = 2**20
# For so long, work before the first batch counts. Not for ever: a rank that waits for a GPU is busy too.
_SECONDS_TO_START = 60.0
_LIMITS_FOR_A_SILENT_SAVE = 2


class Pulse:
    def __init__(self, is_watched: Callable[[], bool]) -> None:
        self.ticks = 0
        self.steps = 0
        self.has_had_a_batch = False
        # The DataLoader's iterator that the main thread is waiting for.
        self.loading: Any = None
        self.is_outside = False
        # Seconds in which this process was running; and among them the moment of its last progress.
        self.clock = self.last_progress = 0.0
        self._is_watched = is_watched
        self._last_look, self._last_tick, self._seen_ticks = time.monotonic(), 0.0, 0
        self._process = Process(os.getpid())
        self._marks: tuple[int, int, int, int] | None = None
        self._busy_seconds = 0.0
        # By connection: the bytes that it had sent at the last progress.
        self._sent: dict[str, int] | None = None
        # They enclose all of the work, so a `train_and_save` among them is no save.
        self._callers = {(file, function) for file, _, function in stacks.of_main_thread()}

    @property
    def idle(self) -> float:
        return self.clock - self.last_progress

    def look(self, limit: float) -> None:
        before, self._last_look = self._last_look, time.monotonic()
        gap = min(self._last_look - before, _LONGEST_GAP)
        clock, ticks = self.clock + gap, self.ticks
        if ticks != self._seen_ticks:
            self._seen_ticks, self._last_tick, self._marks, self.is_outside = ticks, clock, None, False
            self.last_progress, self._sent = clock, None
        else:
            self.is_outside = not self._is_watched()
            if self.is_outside or self._is_at_work(clock - self._last_tick, gap, limit):
                self.last_progress, self._marks, self._sent = clock, None, None
        self.clock = clock

    def _is_at_work(self, since_tick: float, gap: float, limit: float) -> bool:
        """Importing, reading, writing and starting up are progress that no hook tells of."""
        (read, written), (_, by_all_threads) = self._process.traffic(main_thread=True), self._process.traffic()
        # A download or an unpacking may be another program's.
        read += 0 if self.has_had_a_batch else self._process.traffic_below()
        marks = len(sys.modules), read, written, by_all_threads
        self._marks = self._marks or marks
        modules, read, written, by_all_threads = (now - then for now, then in zip(marks, self._marks, strict=True))
        stack = stacks.of_main_thread()
        if stacks.waits_for_ranks(stack):
            return False
        if modules or read + written >= _MANY_BYTES:
            return True
        inner = {(file, function) for file, _, function in stack} - self._callers
        if any("save" in function or file.endswith("async_plugin.py") for file, function in inner):
            is_writing = written > 0 or by_all_threads >= _MANY_BYTES or self._is_uploading()
            return is_writing or since_tick < _LIMITS_FOR_A_SILENT_SAVE * limit
        return not self.has_had_a_batch and since_tick < _SECONDS_TO_START and self._is_busy(gap)

    def _is_uploading(self) -> bool:
        now = processes.bytes_sent()
        before = self._sent = now if self._sent is None else self._sent
        return sum(count - before.get(connection, 0) for connection, count in now.items()) >= _MANY_BYTES

    def _is_busy(self, gap: float) -> bool:
        workers = (Process(pid).busy_seconds for pid in torch_internals.worker_pids(self.loading))
        before, self._busy_seconds = self._busy_seconds, time.process_time() + sum(workers)
        return self._busy_seconds - before > gap / 10
