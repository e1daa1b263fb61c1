"""PBS Professional and OpenPBS."""

import contextlib
import math
import os
import re
import shutil
import time

from lightning_envs.core import commands, variables
from lightning_envs.core.job import Job
from lightning_envs.core.variables import Environ
from lightning_envs.schedulers.base import Scheduler

_JOB_ID = re.compile(r"([0-9]{1,20})(?:\[([0-9]{1,9})\])?(\.[\w.@-]{1,255})?", re.ASCII)
_RUNNING, _WAITING = ("R", "S", "U"), ("Q", "H", "W", "T")


class PBS(Scheduler):
    depth = 30
    _submission = "qsub -v {} SCRIPT"
    _variable_prefixes = ("PBS_",)
    _attempt_variables = ("PBS_JOBCOOKIE",)

    def read(self, environ: Environ) -> Job | None:
        if (name := variables.text(environ, "PBS_JOBID")) is None:
            return None
        if (match := _JOB_ID.fullmatch(name)) is None:
            raise variables.invalid(environ, "PBS_JOBID", "a job id such as 3141.server or 3141[7].server")
        array, task = (match[1], int(match[2])) if match[2] else (None, None)
        return Job(name, submit_folder=environ.get("PBS_O_WORKDIR"), array=array, task=task)

    def end_time(self, job: Job) -> float | None:
        fields = _fields_of(job)
        if (start := _date(fields.get("stime"))) is None:
            return None
        if (limit := re.fullmatch(r"([0-9]+):([0-9]+):([0-9]+)", fields.get("Resource_List.walltime", ""))) is None:
            return math.inf
        return start + int(limit[1]) * 3600 + int(limit[2]) * 60 + int(limit[3])

    def requeue(self, job: Job) -> str | None:
        """Most sites leave this to their operators."""
        return commands.order("qrerun", job.name)

    def live_jobs(self, names: list[str]) -> dict[str, bool]:
        found = _describe(names) if names else {}
        states = {name: found.get(name.partition(".")[0], {}).get("job_state") for name in names}
        return {name: state in _RUNNING for name, state in states.items() if state in (*_RUNNING, *_WAITING)}

    def _attempt(self, job: Job) -> int | None:
        count = _fields_of(job).get("run_count", "")
        return max(0, int(count) - 1) if count.isdecimal() else None

    def _times_of(self, job: Job) -> tuple[float, float] | None:
        fields = _fields_of(job)
        start = _date(fields.get("stime"))
        return None if start is None else (_date(fields.get("qtime")) or start, start)

    def _can_be_asked(self) -> bool:
        # Grid Engine has a qstat too.
        return shutil.which("qstat") is not None and "SGE_ROOT" not in os.environ

    def _can_requeue(self, job: Job) -> bool | None:
        return False if _fields_of(job).get("Rerunable") == "False" else None

    def _cancel(self, job: Job) -> None:
        commands.ask("qdel", job.name)


def _fields_of(job: Job) -> dict[str, str]:
    return _describe([job.name]).get(job.name.partition(".")[0], {})


def _describe(names: list[str]) -> dict[str, dict[str, str]]:
    """By the id without the server, which has several spellings."""
    jobs = commands.ask("qstat", "-f", *filter(_JOB_ID.fullmatch, names)).split("Job Id:")[1:]
    return {
        text.strip().partition("\n")[0].partition(".")[0]: dict(re.findall(r"^ +(\S+) = (.*?)\s*$", text, re.MULTILINE))
        for text in jobs
    }


def _date(text: str | None) -> float | None:
    with contextlib.suppress(ValueError):
        return float(text) if text and text.isdecimal() else time.mktime(time.strptime(text or ""))
    return None
