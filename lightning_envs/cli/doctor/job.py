"""Whether the job that `doctor` runs in would be warned of its end, saved, and run again."""

import math
import signal
import time
from typing import Any

from lightning_envs.core import durations, settings
from lightning_envs.core.job import Job
from lightning_envs.schedulers.base import Scheduler


def describe(scheduler: Scheduler, job: Job) -> dict[str, Any]:
    """Each of the three answers is true, false or, where the scheduler does not show it, None."""
    end = scheduler.end_time(job)
    warned, how_warned = _warned(scheduler, job, end)
    answers = {"warned": (warned, how_warned), "saved": _saved(warned), "run_again": _run_again(scheduler, job)}
    return {
        **{"scheduler": scheduler.name, "name": job.name, "attempt": job.attempt},
        "seconds_left": None if end is None or math.isinf(end) else round(end - time.time()),
        **{question: answer for question, (answer, _) in answers.items()},
        "reasons": {question: reason for question, (_, reason) in answers.items()},
    }


def _warned(scheduler: Scheduler, job: Job, end: float | None) -> tuple[bool | None, str]:
    if (margin := settings.stop_before() or scheduler._margin(job)) and end is not None:
        return True, f"it stops {durations.in_words(margin)} before its time limit"
    if scheduler._will_warn(job):
        return True, f"by {' or '.join(signal.Signals(number).name for number in scheduler.warning_signals)}"
    remedies = [f"add {scheduler.warning_option}"] * bool(scheduler.warning_option)
    remedies += [f"set {settings.STOP_BEFORE}=5m"] * (end is not None)
    unknown = f"; {settings.STOP_BEFORE} does nothing, since the time left is not known" if margin else ""
    if not remedies:
        return False, f"only by SIGTERM, if that reaches the script{unknown}"
    return None if scheduler.warning_option else False, f"no warning was found: {', or '.join(remedies)}{unknown}"


def _saved(warned: bool | None) -> tuple[bool | None, str]:
    if seconds := settings.save_every():
        return True, f"every {durations.in_words(seconds)}, at a warning and at SIGTERM"
    return warned or None, f"at a warning, and at SIGTERM if there is time; against a kill, set {settings.SAVE_EVERY}"


def _run_again(scheduler: Scheduler, job: Job) -> tuple[bool | None, str]:
    if not settings.requeues():
        return False, f"{settings.REQUEUE} is off"
    if (answer := scheduler._can_requeue(job)) is False:
        return False, f"not at its own request; a stop prints the {settings.RUN_ID} that a new job goes on with"
    if (no_status := scheduler._why_no_status(job)) and not scheduler._has_a_command:
        return False, no_status
    ways = ["by the scheduler's command" if answer else "if the scheduler lets the job requeue itself"]
    ways *= scheduler._has_a_command
    if scheduler.requeue_status and not no_status:
        needs = f", which needs {scheduler._status_needs}" if scheduler._status_needs else ""
        ways.append(f"by exit status {scheduler.requeue_status}{needs}")
    return answer, ", or ".join(ways)
