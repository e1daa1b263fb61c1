"""Whether this process is guarded against the end of its job, and from when on. Imports torch only for a guard."""

import os
import secrets
import sys
import threading
from dataclasses import replace
from typing import TYPE_CHECKING

from lightning_envs.core import roles, settings
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.job import Job
from lightning_envs.launchers.detection import NO_LAUNCHER
from lightning_envs.resilience.time_limit import TimeLimit
from lightning_envs.session import session

if TYPE_CHECKING:
    from lightning_envs.rendezvous.rendezvous import Rendezvous
    from lightning_envs.resilience.guard import Guard

_EXPECTING, _PROTECTING = "expecting a warning", "protecting workers"


def expect_a_warning() -> None:
    """In a job, survive the scheduler's warning from now on. A fit or `should_stop` acts on it."""
    if threading.current_thread() is not threading.main_thread() or roles.is_multiprocessing_child():
        return
    has_workers = "torch.utils.data" in sys.modules
    is_done = session().has_happened(_PROTECTING if has_workers else _EXPECTING)
    if is_done or settings.is_off() or session().scheduler().name is None:
        return
    if session().first_time(_EXPECTING) and not session().signals.armed:
        for number in session().scheduler().warning_signals:
            session().signals.expect(number)
    if has_workers and session().first_time(_PROTECTING):
        protect_workers()


def warning_signals(chosen: int | None) -> tuple[int, ...]:
    """`chosen` is the script's. Only a scheduler warns, so elsewhere the signals are the script's own."""
    if session().job() is None:
        return ()
    return tuple(session().scheduler().warning_signals) if chosen is None else (int(chosen),)


def protect_workers() -> None:
    from lightning_envs.resilience import workers

    workers.protect(lambda: session().signals)


def can_resume() -> bool:
    """Tell whether something would start this run again: a scheduler, a launcher, or a user who asked for saves."""
    if session().scheduler().name is not None:
        return session().job() is not None
    return restarts() is not None or (settings.is_set(settings.SAVE_EVERY) and (_is_launched() or is_asked_for()))


def is_asked_for() -> bool:
    """With no launcher, it takes both settings: saves are of no use to a run that has a new id at each start."""
    return settings.is_set(settings.SAVE_EVERY) and settings.is_set(settings.RUN_ID)


def guard_for(run_id: str, rendezvous: "Rendezvous | None") -> "Guard":
    from lightning_envs.resilience.guard import Guard

    job = replace(session().job() or _stand_in(run_id), restarts=restarts() or 0)
    scheduler = session().scheduler()
    time_limit = session().time_limits.setdefault(job, TimeLimit(scheduler, job))
    return Guard(session().signals, scheduler, job, time_limit, rendezvous)


def _stand_in(run_id: str) -> Job:
    """With no scheduler, the launch is the job. Only an id that the user chose is that of several launches."""
    if session().identity.named() is None:
        return Job(run_id, 0)
    return next(iter(session().time_limits), None) or Job(f"{run_id}-{secrets.token_hex(4)}", 0)


def restarts() -> int | None:
    counts = (launcher._restarts(os.environ) for launcher in session().launchers.all().values())
    return next((count for count in counts if count is not None), None)


def _is_launched() -> bool:
    try:
        return session().launch() is not NO_LAUNCHER
    except LaunchError:
        return True
