"""Flux as the owner of the job: the enclosing batch job, if there is one. It has no requeue."""

import math
import os
import re
import shutil
import time

from lightning_envs.core import commands, variables
from lightning_envs.core.job import Job
from lightning_envs.core.variables import Environ
from lightning_envs.schedulers.base import ALRM, USR1, Scheduler

_ID = re.compile(r"\w[\w.-]{0,63}")
_NO_LIMIT = 2**32 - 1


class Flux(Scheduler):
    depth = 40
    # The time limit sends the second, five seconds before the kill.
    warning_signals = (USR1, ALRM)
    warning_option = "`--signal=USR1@120s` to `flux run`"
    _submission = "{} flux batch SCRIPT"
    _counts_attempts = True
    _why_no_requeue = "Flux cannot run a job again"
    _variable_prefixes = ("FLUX_",)

    def read(self, environ: Environ) -> Job | None:
        variable = "FLUX_ENCLOSING_ID" if variables.text(environ, "FLUX_ENCLOSING_ID") else "FLUX_JOB_ID"
        # Flux takes either letter, and writes the first only where the locale has it.
        if not (name := environ.get(variable, "").strip().replace("ƒ", "f")):
            return None
        if not _ID.fullmatch(name):
            raise variables.invalid(environ, variable, "a job id such as f3izcTrP")
        return Job(name)

    def end_time(self, job: Job) -> float | None:
        if not (left := commands.ask("flux", "job", "timeleft")).isdecimal():
            return None
        return math.inf if int(left) >= _NO_LIMIT else time.time() + int(left)

    def live_jobs(self, names: list[str]) -> dict[str, bool]:
        # From inside a batch job, the jobs are those of the instance above.
        question = ("jobs", "--no-header", "--filter=pending,running", "--format={id.f58} {state}")
        answers = [commands.ask("flux", *option, *question) for option in ((), ("--parent",)) if names]
        states = dict(re.findall(r"(\S+) (\w+)", "\n".join(answers).replace("ƒ", "f")))
        return {name: states[name] == "RUN" for name in names if states.get(name, "CLEANUP") != "CLEANUP"}

    def _will_warn(self, job: Job) -> bool:
        own = variables.text(os.environ, "FLUX_JOB_ID")
        return own is not None and '"timeleft"' in commands.ask("flux", "job", "info", own, "jobspec")

    def _can_be_asked(self) -> bool:
        return shutil.which("flux") is not None
