"""Say early that a fit will not end within the job's time limit, if nothing is set up for that."""

import math
import time
from typing import Any

from lightning_envs.core import durations, settings
from lightning_envs.core.deadline import Background
from lightning_envs.core.log import log
from lightning_envs.integration.compat import loops
from lightning_envs.resilience.guard import Guard
from lightning_envs.session import session

# They are slow: workers start, and kernels are compiled.
_FIRST_BATCHES = 2
_SECONDS_TO_THE_FIRST_LOOK = 5.0
_ADVICE = "the advice on the time limit"


class Pace:
    def __init__(self, trainer: Any, guard: Guard) -> None:
        self._trainer = trainer
        self._guard = guard
        self._batches = -_FIRST_BATCHES - 1
        self._start = 0.0
        is_needed = guard.is_rank_zero and guard.scheduler.name and guard.margin is None and not guard.signals.held_back
        self._next_look = _SECONDS_TO_THE_FIRST_LOOK if is_needed else math.inf

    def note_batch(self) -> None:
        self._batches += 1
        if self._batches <= 0:
            self._start = time.monotonic()
        elif (elapsed := time.monotonic() - self._start) > self._next_look:
            needed = loops.seconds_to_go(self._trainer, elapsed / self._batches)
            self._next_look = 2 * elapsed
            if needed < math.inf:
                self._next_look = math.inf
                # A busy scheduler answers late, and all ranks would wait for this one.
                Background(lambda: self._look(needed, elapsed))

    def _look(self, needed: float, elapsed: float) -> None:
        if needed > (left := self._guard.time_limit.left()):
            self._advise(needed, left)
        else:
            self._next_look = 2 * elapsed

    def _advise(self, needed: float, left: float) -> None:
        scheduler, job = self._guard.scheduler, self._guard.job
        if session().first_time(_ADVICE) and not scheduler._will_warn(job):
            log.warning(
                "At its present pace this fit needs %s more, but job %s ends in %s. Unless it was submitted with a "
                "warning signal, it will not be requeued. %s %s=5m.",
                *(durations.in_words(needed), job.name, durations.in_words(left)),
                *(
                    f"Add {scheduler.warning_option}, or set" if scheduler.warning_option else "Set",
                    settings.STOP_BEFORE,
                ),
            )
