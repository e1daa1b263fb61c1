"""IBM Spectrum LSF."""

import contextlib
import math
import os
import re
import shutil
import time

from lightning_envs.core import commands, variables
from lightning_envs.core.job import Job
from lightning_envs.core.variables import Environ
from lightning_envs.schedulers.base import USR1, USR2, Scheduler

_NAME = re.compile(r"[0-9]+(\[[0-9]+\])?")
_A_DAY = 24 * 3600
_RUNNING, _WAITING = ("RUN", "USUSP", "SSUSP", "PROV"), ("PEND", "PSUSP", "WAIT")


class LSF(Scheduler):
    depth = 30
    # The run limit sends the first by itself.
    warning_signals = (USR2, USR1)
    warning_option = "`#BSUB -wa USR1 -wt 5`"
    requeue_status = 99
    _status_needs = "`#BSUB -Q 99`, and a batch script that passes the status on"
    _submission = "{} bsub < SCRIPT"
    _variable_prefixes = ("LSB_", "LSF_", "LS_")
    _attempt_variables = ("LS_JOBPID", "LSB_MCPU_HOSTS")

    def read(self, environ: Environ) -> Job | None:
        if (number := variables.integer(environ, "LSB_JOBID", highest=2**64)) is None:
            return None
        task = variables.integer(environ, "LSB_JOBINDEX") or None
        return Job(
            f"{number}[{task}]" if task else str(number),
            submit_folder=environ.get("LS_SUBCWD"),
            array=str(number) if task else None,
            task=task,
            # Ids wrap around, but the job's file is named after the time of its submission.
            submission=os.path.basename(environ.get("LSB_JOBFILENAME", "")).partition(".")[0] or None,
        )

    def end_time(self, job: Job) -> float | None:
        left = commands.ask("bjobs", "-noheader", "-o", "time_left", job.name)
        if (match := re.match(r"([0-9]+):([0-9]+)", left)) is None:
            return math.inf if left == "-" else None
        return time.time() + int(match[1]) * 3600 + int(match[2]) * 60

    def requeue(self, job: Job) -> str | None:
        return commands.order("brequeue", job.name)

    def live_jobs(self, names: list[str]) -> dict[str, bool]:
        names = list(filter(_NAME.fullmatch, names))
        answer = commands.ask("bjobs", "-noheader", "-o", "jobid jobindex stat", *names) if names else ""
        return {
            number if task == "0" else f"{number}[{task}]": state in _RUNNING
            for number, task, state in re.findall(r"([0-9]+) +([0-9]+) +(\w+)", answer)
            if state in (*_RUNNING, *_WAITING)
        }

    def _start_time(self, job: Job) -> float | None:
        """It has no year, and seconds only at some sites."""
        answer, year = commands.ask("bjobs", "-noheader", "-o", "start_time", job.name), time.localtime().tm_year
        with contextlib.suppress(ValueError):
            if match := re.match(r"[A-Za-z]{3} +[0-9]+ [0-9]+:[0-9]+", answer):
                dates = (time.strptime(f"{each} {match[0]}", "%Y %b %d %H:%M") for each in (year, year - 1))
                return next(start for start in map(time.mktime, dates) if start < time.time() + _A_DAY)
        return None

    def _can_be_asked(self) -> bool:
        return shutil.which("bjobs") is not None

    def _can_requeue(self, job: Job) -> bool | None:
        return True if shutil.which("brequeue") or "99" in os.environ.get("LSB_EXIT_REQUEUE", "").split() else None

    def _will_warn(self, job: Job) -> bool:
        return True

    def _cancel(self, job: Job) -> None:
        commands.ask("bkill", job.name)
