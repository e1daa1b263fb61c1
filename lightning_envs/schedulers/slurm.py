"""Slurm as the owner of the job. Its steps are read in `launchers/slurm.py`."""

import contextlib
import re
import subprocess
import time

from lightning_envs.core import variables
from lightning_envs.core.deadline import timeout_seconds
from lightning_envs.core.job import Job
from lightning_envs.core.variables import Environ
from lightning_envs.schedulers.base import Scheduler

_BINDING_VARIABLES = ("SLURMD_TRES_BIND", "SLURM_TRES_BIND", "SLURM_GPU_BIND", "SLURM_GPUS_PER_TASK")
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
        return Job(
            str(number) if array is None or task is None else f"{array}_{task}",
            variables.integer(environ, "SLURM_RESTART_COUNT") or 0,
            environ.get("SLURM_CLUSTER_NAME"),
            environ.get("SLURM_SUBMIT_DIR"),
        )

    def end_time(self, job: Job) -> float | None:
        # The time left, since a date would be in the site's format and time zone.
        match = _TIME_LEFT.match(_ask("squeue", "--noheader", f"--jobs={job.name}", "--format=%L"))
        if match is None:
            return None
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return time.time() + ((days * 24 + hours) * 60 + minutes) * 60 + seconds

    def requeue(self, job: Job) -> str | None:
        command = ["scontrol", "requeue", job.name]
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


def _ask(*command: str) -> str:
    """Return the controller's answer, or nothing."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=20).stdout.strip()
    return ""
