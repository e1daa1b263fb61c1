"""End a stalled launch. Its ranks cannot be asked to: they run no handlers, and some are stopped."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from lightning_envs.core import settings
from lightning_envs.core.deadline import Background
from lightning_envs.core.job import Job
from lightning_envs.core.log import log
from lightning_envs.core.processes import Process
from lightning_envs.resilience.watchdog.peers import FROZEN, UNREACHABLE
from lightning_envs.schedulers.base import Scheduler

# A slow controller may take most of it over a requeue.
MOST_SECONDS = 180.0
_STATUS = 1
_SECONDS_FOR_THE_SCHEDULER = 10.0


@dataclass(frozen=True)
class Policy:
    action: str
    # Why the job must not be run again.
    objection: str | None
    scheduler: Scheduler
    job: Job | None
    launcher_restarts: bool

    def carry_out(self, silences: set[str], end_the_ranks: Callable[[int], None]) -> None:
        """The scheduler comes first: once a rank is gone, the others fail, and this process with them."""
        restarts = self.action == "restart" and self._restart()
        if not restarts:
            log.error("Ending the job, since %s is %s.", settings.ON_STALL, self.action)
        # Its launcher would wait for the lost host, and keep the others.
        if not restarts and UNREACHABLE in silences and (job := self.job) is not None:
            Background(lambda: self.scheduler._cancel(job)).wait(_SECONDS_FOR_THE_SCHEDULER)
        elif not restarts and FROZEN in silences:
            Background(self.scheduler._kill_launch).wait(_SECONDS_FOR_THE_SCHEDULER)
        end_the_ranks((restarts and self.scheduler.requeue_status) or _STATUS)

    def _restart(self) -> bool:
        failure = self.objection
        if failure is None and self.job is not None:
            failure = self._requeue(self.job)
        elif failure is None:
            failure = "no scheduler owns this process"
        if failure is not None and self.objection is None and self.launcher_restarts:
            log.error("Ending the ranks, so that the launcher starts them again.")
        elif failure is not None:
            log.error("The job is not restarted: %s.", failure.rstrip("."))
            return False
        return True

    def _requeue(self, job: Job) -> str | None:
        scheduler = self.scheduler
        # A requeue would bring back a job that has just been cancelled. An exit status would not.
        if scheduler._can_be_asked() and not scheduler.live_jobs([job.name]).get(job.name):
            failure: str | None = "the scheduler does not list it as running"
        else:
            if scheduler._tries_to_requeue:
                log.error("Requeueing job %s, which goes on from its last checkpoint.", job.name)
            failure = scheduler.requeue(job)
        if failure is not None and scheduler.requeue_status:
            if no_status := scheduler._why_no_status(job):
                return no_status
            log.error("Exiting with status %d, for the job to be run again.", scheduler.requeue_status)
            return None
        return failure


def end_this_rank(frozen: list[Any], status: int) -> NoReturn:
    """With its workers, and with those of the `frozen` ranks, each a pid and its start, that are on this host."""
    own = Process(os.getpid())
    ranks = [own, *(Process(pid) for pid, started in frozen if Process(pid).started == started)]
    for process in {each for rank in ranks for each in (*rank.descendants(), rank)} - {own}:
        with contextlib.suppress(OSError):
            os.kill(process.pid, signal.SIGKILL)
    # The main thread may hold the stream's lock.
    Background(sys.stdout.flush).wait(1)
    os._exit(status)
