"""How long the job has left. One rank asks the scheduler, and seldom."""

import math
import time

from lightning_envs.core import durations, settings
from lightning_envs.core.job import Job
from lightning_envs.schedulers.base import Scheduler

_SECONDS_BETWEEN_QUESTIONS = 600.0
_SECONDS_AFTER_NO_ANSWER = 60.0
# Schedulers count in whole seconds.
_SLACK = 2.0


class TimeLimit:
    def __init__(self, scheduler: Scheduler, job: Job) -> None:
        self._scheduler = scheduler
        self._job = job
        # Both on the monotonic clock.
        self._end = math.inf
        self._next_question = -math.inf

    def left(self) -> float:
        """In seconds; infinite if there is no limit, or none is known."""
        if (now := time.monotonic()) >= self._next_question:
            end = self._scheduler.end_time(self._job)
            self._end = self._end if end is None else end - time.time() + time.monotonic()
            self._next_question = now + (_SECONDS_AFTER_NO_ANSWER if end is None else _SECONDS_BETWEEN_QUESTIONS)
        return self._end - time.monotonic()

    def is_within(self, margin: float) -> bool:
        """The limit may have been extended, so the scheduler is asked again before the answer is yes."""
        if self.left() > margin:
            return False
        self._next_question = -math.inf
        return self.left() <= margin + _SLACK

    def why_too_short(self, margin: float) -> str | None:
        start = self._scheduler._start_time(self._job)
        if start is None or (limit := time.time() + self.left() - start) > margin + _SLACK:
            return None
        return (
            f"{settings.STOP_BEFORE} is {durations.in_words(margin)}, which leaves nothing of the job's "
            f"{durations.in_words(limit)}. Lower it, or raise the time limit."
        )
