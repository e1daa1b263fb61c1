"""Count a job's attempts where its scheduler does not. A second launch within one attempt must not count."""

import os
import socket
from dataclasses import replace
from typing import Any

from lightning_envs.core import files, processes
from lightning_envs.core.job import Job
from lightning_envs.core.processes import Process
from lightning_envs.runs import notes
from lightning_envs.schedulers.base import Scheduler


def count(job: Job, scheduler: Scheduler) -> tuple[Job, dict[str, Any] | None]:
    """Return the job with its attempt, and the note by which the next launch will tell its own. Writes nothing."""
    if scheduler._counts_attempts:
        return job, None
    own: dict[str, Any] = {"start": None, "script": _mark(_first_process(job, scheduler))}
    marks = list(map(os.environ.get, scheduler._attempt_variables))
    own["marks"] = files.digest(marks) if any(marks) else None
    if (attempt := scheduler._attempt(job)) is None:
        own["start"], last = scheduler._start_time(job), notes.peek(job, notes.ATTEMPTS)
        attempt = max(job.attempt, last["attempt"] + (not _is_same(last, own)) if last else 0)
    return replace(job, attempt=attempt), {**own, "attempt": attempt}


def _is_same(last: dict[str, Any], own: dict[str, Any]) -> bool:
    """By the scheduler's word, or else for as long as the process lives with which the last attempt began."""
    for sign in ("start", "marks"):
        if last[sign] and own[sign]:
            return bool(last[sign] == own[sign])
    return bool(last["script"] == _mark(Process(last["script"][-2])))


def _first_process(job: Job, scheduler: Scheduler) -> Process:
    """The job's script, or the container's first process."""
    found = Process(os.getpid())
    for process in [*(parent for _, parent in processes.lineage()), Process(1)]:
        try:
            its_job = scheduler.read(process.environ)
        except Exception:
            continue
        if its_job is not None and its_job.name == job.name:
            found = process
    return found


def _mark(process: Process) -> list[object]:
    """No other process has it, before or after."""
    return [socket.gethostname(), processes.boot(), process.pid, process.started]
