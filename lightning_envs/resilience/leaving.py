"""How the ranks end once they have saved: so that the job runs again, unless it was cancelled."""

import contextlib
import logging
import signal
import time
from collections.abc import Callable
from typing import Any, NoReturn

from lightning_envs.core import durations, settings
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.log import log
from lightning_envs.resilience.guard import TIME_IS_UP, Guard
from lightning_envs.resilience.signals import blocked

_SECONDS_FOR_THE_SCHEDULER_TO_END_US = 5.0
# A scheduler looks at its deadlines only now and then.
_SECONDS_PAST_THE_GRACE = 120.0
_LONGEST_GRACE = 24 * 3600.0

# Makes the exception for an exit status after SIGTERM.
Terminated = Callable[[int], BaseException]


def leave(
    guard: Guard,
    saved: str,
    by_hand: str,
    terminated: Terminated,
    objection: str | None,
    note_end: Callable[[str], None],
) -> NoReturn:
    """Requeue unless the job is being terminated or rank 0 has an `objection`, and exit. The texts are for the log."""
    signals = guard.signals
    # Asked only now, since a cancellation may have come during the save.
    numbers = guard.signals_of_all("the end of the save")
    note_end("terminated" if signal.SIGTERM in numbers else "warned")
    status = 128 + min(numbers) if numbers else 1
    if signal.SIGTERM in numbers:
        _say(guard, f"Got SIGTERM. {saved}. Not requeueing; if the job is started again, the run resumes. {by_hand}")
        sit_out_the_grace(guard)
        raise terminated(128 + signal.SIGTERM)
    if numbers & signals.held_back.keys():
        _say(guard, f"{saved}. Requeueing is up to submitit.")
        signals.received.update(numbers)
        signals.release_submitit()
    elif not guard.by_rank_zero("the way to leave", None, lambda _: settings.requeues()):
        _say(guard, f"{_cause(guard, numbers)}{saved}. Not requeueing, since {settings.REQUEUE} is off. {by_hand}")
        raise _exit(guard, status, terminated)
    elif isinstance(outcome := _requeue(guard, numbers, saved, objection), str):
        _say(guard, f"The job was not requeued: {outcome}\n{_cause(guard, numbers)}{saved}. {by_hand}", logging.ERROR)
        raise _exit(guard, 1, terminated)
    elif outcome is not None:
        needs = f" That needs {guard.scheduler._status_needs}." if guard.scheduler._status_needs else ""
        _say(
            guard,
            f"Exiting with status {outcome}, for the job to be run again.{needs} If it is not: {by_hand}".removesuffix(
                " If it is not: "
            ),
        )
        # A launcher ends the other ranks as soon as one has failed, and may then report their status.
        with contextlib.suppress(RuntimeError):
            guard.wait_for_all("the exit")
        raise _exit(guard, outcome, terminated)
    else:
        status = guard.scheduler.requeue_status or status
    # Exiting first would let the batch script go on, or the launcher kill rank 0, before the scheduler acts.
    _wait_for_sigterm(guard, Deadline(_SECONDS_FOR_THE_SCHEDULER_TO_END_US))
    raise _exit(guard, status, terminated)


def sit_out_the_grace(guard: Guard) -> None:
    """A pre-empted job that exits before the scheduler ends it counts as failed, and is not requeued."""

    def grace(_: list[Any]) -> float | None:
        if not guard.scheduler._is_preempting(guard.job):
            return None
        left = min((guard.scheduler.end_time(guard.job) or time.time()) - time.time(), _LONGEST_GRACE)
        log.warning(
            "Job %s is being pre-empted. Waiting for the scheduler to end it, so that it can be requeued.",
            guard.job.name,
        )
        return max(left, 0) + _SECONDS_PAST_THE_GRACE

    # The scheduler may already have ended a rank.
    with contextlib.suppress(RuntimeError):
        # A launcher may repeat the first SIGTERM, so after each the scheduler is asked again.
        while True:
            guard.signals.received.discard(signal.SIGTERM)
            seconds = guard.by_rank_zero("the end of the job", None, grace)
            if seconds is None or not _wait_for_sigterm(guard, Deadline(seconds)):
                break
    guard.signals.received.add(signal.SIGTERM)


def _wait_for_sigterm(guard: Guard, patience: Deadline) -> bool:
    while signal.SIGTERM not in guard.signals.received and not patience.passed:
        time.sleep(0.05)
    return signal.SIGTERM in guard.signals.received


def _requeue(guard: Guard, numbers: set[int], saved: str, objection: str | None) -> Any:
    """Return None if the job is requeued, or the exit status that will do it, or why it is not."""

    def ask(_: list[Any]) -> str | int | None:
        is_late = guard.margin is not None and TIME_IS_UP in numbers
        if reason := objection or (is_late and guard.time_limit.why_too_short(guard.margin or 0)):
            return reason
        if signal.SIGTERM in guard.signals.received:
            return "it got SIGTERM"
        no_status = guard.scheduler._why_no_status(guard.job)
        if guard.scheduler._has_a_command or (guard.scheduler.requeue_status and not no_status):
            _say(guard, f"{_cause(guard, numbers)}{saved}. Requeueing job {guard.job.name}.")
        # The scheduler answers by sending SIGTERM to the whole job, and its command must live to report success.
        with blocked({*guard.signals.armed, signal.SIGTERM, signal.SIGINT}):
            failure = guard.scheduler.requeue(guard.job)
        return failure and (no_status or guard.scheduler.requeue_status or failure)

    try:
        return guard.by_rank_zero("the requeue", None, ask)
    except RuntimeError:
        # The requeue has already ended a rank.
        return None


def _cause(guard: Guard, numbers: set[int]) -> str:
    if guard.margin is not None and TIME_IS_UP in numbers:
        return f"The job ends within {durations.in_words(guard.margin)}. "
    return "".join(f"Got {signal.Signals(number).name}. " for number in sorted(numbers - {TIME_IS_UP})[:1])


def _exit(guard: Guard, status: int, terminated: Terminated) -> BaseException:
    return terminated(status) if signal.SIGTERM in guard.signals.received else SystemExit(status)


def _say(guard: Guard, message: str, level: int = logging.WARNING) -> None:
    if guard.is_rank_zero:
        log.log(level, "%s", message.strip())
