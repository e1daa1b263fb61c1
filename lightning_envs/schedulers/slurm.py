"""Slurm as the owner of the job. Its steps are read in `launchers/slurm.py`."""

import contextlib
import os
import re
import subprocess
import time

from lightning_envs.core import variables
from lightning_envs.core.deadline import timeout_seconds
from lightning_envs.core.job import Job
from lightning_envs.core.variables import Environ
from lightning_envs.schedulers.base import Scheduler

_BINDING_VARIABLES = ("SLURMD_TRES_BIND", "SLURM_TRES_BIND", "SLURM_GPU_BIND", "SLURM_GPUS_PER_TASK")
_RUNNING = ("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING")
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD")
_TIME_LEFT = re.compile(r"(?:([0-9]+)-)?(?:([0-9]+):)?([0-9]+):([0-9]+)")


def job_id(environ: Environ) -> int | None:
    return variables.integer(environ, "SLURM_JOB_ID", highest=2**64)


class Slurm(Scheduler):
    name = "slurm"

    def __init__(self) -> None:
        self._addresses: dict[str, str | None] = {}

    def read(self, environ: Environ) -> Job | None:
        if (number := job_id(environ)) is None:
            return None
        array = variables.integer(environ, "SLURM_ARRAY_JOB_ID", highest=2**64)
        task = variables.integer(environ, "SLURM_ARRAY_TASK_ID")
        is_task = array is not None and task is not None
        return Job(
            f"{array}_{task}" if is_task else str(number),
            variables.integer(environ, "SLURM_RESTART_COUNT") or 0,
            environ.get("SLURM_CLUSTER_NAME"),
            environ.get("SLURM_SUBMIT_DIR"),
            str(array) if is_task else None,
            task if is_task else None,
        )

    def start_time(self, job: Job) -> float | None:
        # The variable came with Slurm 23.02.
        start = variables.text(os.environ, "SLURM_JOB_START_TIME") or _queue([self._true_name(job)], "%S")
        return float(start) if start.isdecimal() else None

    def live_jobs(self, names: list[str]) -> dict[str, bool]:
        states = dict(line.partition(" ")[::2] for line in _queue(names, "%i %T").splitlines()) if names else {}
        return {name: state in _RUNNING for name, state in states.items() if state in _RUNNING or state in _WAITING}

    def was_named_by_salloc(self, job: Job) -> bool:
        """Tell whether the name "interactive" may be salloc's default, and so no one's choice."""
        fields = _ask("scontrol", "show", "job", job.name).split()
        return {"JobName=interactive", "BatchFlag=0", "Command=(null)"} <= set(fields)

    def _true_name(self, job: Job) -> str:
        """A job that an array task submitted inherits that task's variables."""
        if job.array is None:
            return job.name
        number = str(job_id(os.environ))
        names = dict(line.partition(" ")[::2] for line in _queue([number], "%A %i").splitlines())
        return number if names.get(number) == number else job.name

    def end_time(self, job: Job) -> float | None:
        # The time left, since a date would be in the site's format and time zone.
        match = _TIME_LEFT.match(_queue([job.name], "%L"))
        if match is None:
            return None
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return time.time() + ((days * 24 + hours) * 60 + minutes) * 60 + seconds

    def requeue(self, job: Job) -> str | None:
        command = ["scontrol", "requeue", self._true_name(job)]
        try:
            process = subprocess.run(command, capture_output=True, text=True, timeout=min(120, timeout_seconds()))
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"`{' '.join(command)}` could not be run: {error}"
        if process.returncode != 0:
            return f"`{' '.join(command)}` failed: {(process.stderr or process.stdout).strip() or process.returncode}"
        return None

    def address_of(self, node: str) -> str | None:
        if node not in self._addresses:
            match = re.search(r"\bNodeAddr=(\S+)", _ask("scontrol", "show", "node", node))
            self._addresses[node] = match[1] if match and variables.is_host(match[1]) else None
        return self._addresses[node]

    def gpus_on_node(self, environ: Environ) -> int | None:
        return variables.integer(environ, "SLURM_GPUS_ON_NODE")

    def binds_gpus(self, environ: Environ) -> bool:
        return any(variables.text(environ, name) for name in _BINDING_VARIABLES)


def _queue(names: list[str], fields: str) -> str:
    return _ask("squeue", "--noheader", "--array", f"--jobs={','.join(names)}", f"--format={fields}")


def _ask(*command: str) -> str:
    """Return the controller's answer, or nothing."""
    # People's own defaults for squeue would hide jobs.
    environ = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        environ["SLURM_TIME_FORMAT"] = "%s"
        done = subprocess.run(command, env=environ, capture_output=True, text=True, errors="replace", timeout=20)
        return done.stdout.strip()
    return ""
