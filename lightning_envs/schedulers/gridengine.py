"""Grid Engine, in its Sun, Son of and Altair lines."""

import contextlib
import math
import os
import shutil
from datetime import datetime
from xml.etree import ElementTree

from lightning_envs.core import commands, variables
from lightning_envs.core.job import Job
from lightning_envs.core.variables import Environ
from lightning_envs.schedulers.base import USR1, USR2, Scheduler

_USUAL_NOTICE_SECONDS = 60.0


class GridEngine(Scheduler):
    depth = 30
    # From `s_rt`, and from `-notify`.
    warning_signals = (USR1, USR2)
    warning_option = "`#$ -l s_rt=TIME`"
    # `qmod -rj` would need `-r y`, and would bring back a job that `qdel` has just warned.
    requeue_status = 99
    _status_needs = "a batch script that passes the status on"
    _submission = "qsub -v {} SCRIPT"
    _variable_prefixes = ("SGE_", "PE_", "JOB_", "RESTARTED", "QUEUE", "TMP", "NHOSTS", "NQUEUES", "NSLOTS")

    def read(self, environ: Environ) -> Job | None:
        # Login shells have SGE_ROOT, and JOB_ID may be anyone's.
        if not all(variables.text(environ, name) for name in ("SGE_ROOT", "JOB_ID", "SGE_TASK_ID")):
            return None
        number = variables.required_integer(environ, "JOB_ID", highest=2**64)
        task = None if environ["SGE_TASK_ID"].strip() == "undefined" else variables.integer(environ, "SGE_TASK_ID")
        return Job(
            f"{number}.{task}" if task else str(number),
            # It does not count further.
            min(1, variables.integer(environ, "RESTARTED") or 0),
            environ.get("SGE_CLUSTER_NAME"),
            environ.get("SGE_O_WORKDIR"),
            str(number) if task else None,
            task,
        )

    def end_time(self, job: Job) -> float | None:
        entry = _queue().get(job.name)
        if entry is None or (start := _start_of(entry)) is None:
            return None
        limits = _limits(entry)
        return start + min(limits.get(name, math.inf) for name in ("h_rt", "s_rt" if _dies_at_s_rt(job) else "h_rt"))

    def live_jobs(self, names: list[str]) -> dict[str, bool]:
        entries = _queue() if names else {}
        return {name: entries[name].get("state") == "running" for name in names if name in entries}

    def _attempt(self, job: Job) -> int | None:
        return None if job.attempt else 0

    def _times_of(self, job: Job) -> tuple[float, float] | None:
        """A running job's entry no longer tells when it was submitted."""
        entry = _queue().get(job.name)
        return (start, start) if entry is not None and (start := _start_of(entry)) else None

    def _can_be_asked(self) -> bool:
        return shutil.which("qstat") is not None and "SGE_ROOT" in os.environ

    def _can_requeue(self, job: Job) -> bool | None:
        return os.environ.get("JOB_SCRIPT") not in ("QRLOGIN", "QLOGIN", "INTERACTIVE")

    def _will_warn(self, job: Job) -> bool:
        """`-notify` does not count: a job that has reached `h_rt` is never requeued."""
        entry = _queue().get(job.name)
        return entry is not None and "s_rt" in _limits(entry) and not _dies_at_s_rt(job)

    def _margin(self, job: Job) -> float | None:
        """The time that the job meant to have between its two limits."""
        entry = _queue().get(job.name) if _dies_at_s_rt(job) else None
        if entry is None or "s_rt" not in (limits := _limits(entry)):
            return None
        between = limits.get("h_rt", 0) - limits["s_rt"]
        return min(between if between > 0 else _USUAL_NOTICE_SECONDS, limits["s_rt"] / 3)

    def _cancel(self, job: Job) -> None:
        commands.ask("qdel", job.name)


def _dies_at_s_rt(job: Job) -> bool:
    """A requeued job gets `s_rt` as its hard limit. On several hosts, the signal kills Grid Engine's `qrsh_starter`."""
    return job.attempt > 0 or variables.text(os.environ, "NHOSTS") not in (None, "1")


def _queue() -> dict[str, ElementTree.Element]:
    """This user's jobs, with one entry for each array task. `$user` is Grid Engine's own word."""
    entries = {}
    with contextlib.suppress(ElementTree.ParseError):
        answer = commands.ask("qstat", "-xml", "-r", "-g", "d", "-u", "$user")
        for entry in ElementTree.fromstring(answer).iter("job_list"):
            entries[".".join(filter(None, map(entry.findtext, ("JB_job_number", "tasks"))))] = entry
    return entries


def _start_of(entry: ElementTree.Element) -> float | None:
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(entry.findtext("JAT_start_time") or "").timestamp()
    return None


def _limits(entry: ElementTree.Element) -> dict[str | None, float]:
    """The job's requests that are times, which stand as seconds or as `h:m:s`."""
    limits = {}
    for request in entry.iter("hard_request"):
        with contextlib.suppress(ValueError):
            parts = reversed((request.text or "").split(":"))
            limits[request.get("name")] = sum(float(part or 0) * 60**power for power, part in enumerate(parts))
    return limits
