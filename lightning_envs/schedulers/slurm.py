"""Slurm as the owner of the job. Its steps are read in `launchers/slurm.py`."""

import math
import os
import re
import shutil
import time

from lightning_envs.core import commands, variables
from lightning_envs.core.job import Job
from lightning_envs.core.variables import Environ
from lightning_envs.schedulers.base import Scheduler

_BINDING_VARIABLES = ("SLURMD_TRES_BIND", "SLURM_TRES_BIND", "SLURM_GPU_BIND", "SLURM_GPUS_PER_TASK")
_RUNNING = ("RUNNING", "SUSPENDED", "STOPPED", "CONFIGURING")
_WAITING = ("PENDING", "REQUEUED", "REQUEUE_HOLD")
_SIGNAL_OPTION = re.compile(r"^(?!\s*#(?!SBATCH)).*\s--sig(n|na|nal)?[= ]", re.MULTILINE)
_TIME_LEFT = re.compile(r"(?:([0-9]+)-)?(?:([0-9]+):)?([0-9]+):([0-9]+)")


def job_id(environ: Environ) -> int | None:
    return variables.integer(environ, "SLURM_JOB_ID", highest=2**64)


class Slurm(Scheduler):
    depth = 50
    warning_option = "`#SBATCH --signal=USR1@120`"
    _submission = "{} sbatch SCRIPT"
    _counts_attempts = True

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

    def _can_requeue(self, job: Job) -> bool | None:
        fields = set(_ask("scontrol", "show", "job", self._true_name(job)).split())
        return {"Requeue=1", "BatchFlag=1"} <= fields if fields else None

    def _start_time(self, job: Job) -> float | None:
        # The variable came with Slurm 23.02.
        start = variables.text(os.environ, "SLURM_JOB_START_TIME") or _queue([self._true_name(job)], "%S")
        return float(start) if start.isdecimal() else None

    def _times_of(self, job: Job) -> tuple[float, float] | None:
        times = re.fullmatch(r"([0-9]+) ([0-9]+)", _queue([job.name], "%V %S"))
        return (float(times[1]), float(times[2])) if times else None

    def _can_be_asked(self) -> bool:
        return shutil.which("squeue") is not None

    def _cancel(self, job: Job) -> None:
        _ask("scancel", "--signal=KILL", self._true_name(job))

    def _kill_launch(self) -> None:
        step, nodes = (variables.text(os.environ, name) or "" for name in ("SLURM_STEP_ID", "SLURM_STEP_NUM_NODES"))
        # A terminal's step is the user's shell.
        if step.isdecimal() and nodes not in ("", "1") and "SLURM_PTY_PORT" not in os.environ:
            # Else scancel tells the nodes itself, and dies with its own node's tasks before it has told them all.
            _ask("scancel", "--ctld", "--signal=KILL", f"{job_id(os.environ)}.{step}")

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
        left = _queue([self._true_name(job)], "%L")
        if (match := _TIME_LEFT.match(left)) is None:
            return math.inf if left.startswith(("UNLIMITED", "NOT_SET")) else None
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return time.time() + ((days * 24 + hours) * 60 + minutes) * 60 + seconds

    def _is_preempting(self, job: Job) -> bool:
        answer = _ask("scontrol", "show", "job", self._true_name(job))
        return "JobState=RUNNING" in answer.split() and re.search(r"\bPreemptTime=[0-9]", answer) is not None

    def _will_warn(self, job: Job) -> bool:
        """Slurm does not show a job's signal, and only its accounting keeps the command that submitted it."""
        number = str(job_id(os.environ))
        questions = (
            ("scontrol", "write", "batch_script", number, "-"),
            ("sacct", f"--jobs={number}", "--noheader", "--parsable2", "--format=SubmitLine"),
        )
        is_in_a_variable = any(variables.text(os.environ, f"{each}_SIGNAL") for each in ("SBATCH", "SALLOC", "SLURM"))
        return is_in_a_variable or any(_SIGNAL_OPTION.search(_ask(*each)) for each in questions)

    def requeue(self, job: Job) -> str | None:
        return commands.order("scontrol", "requeue", self._true_name(job))

    def _address_of(self, node: str) -> str | None:
        if node not in self._addresses:
            match = re.search(r"\bNodeAddr=(\S+)", _ask("scontrol", "show", "node", node))
            self._addresses[node] = match[1] if match and variables.is_host(match[1]) else None
        return self._addresses[node]

    def _gpus_on_node(self, environ: Environ) -> int | None:
        return variables.integer(environ, "SLURM_GPUS_ON_NODE")

    def _binds_gpus(self, environ: Environ) -> bool:
        return any(variables.text(environ, name) for name in _BINDING_VARIABLES)


def _queue(names: list[str], fields: str) -> str:
    return _ask("squeue", "--noheader", "--array", f"--jobs={','.join(names)}", f"--format={fields}")


def _ask(*command: str) -> str:
    """Return the controller's answer, or nothing."""
    # People's own defaults for squeue would hide jobs.
    environ = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    return commands.ask(*command, environ={**environ, "SLURM_TIME_FORMAT": "%s"})
