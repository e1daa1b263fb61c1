"""Ask Slurm to run this job again."""

import signal
import subprocess

from lightning_envs.core.deadline import timeout_seconds
from lightning_envs.launchers.slurm import Job
from lightning_envs.resilience import signals


def requeue(job: Job) -> str | None:
    """Return None, or why it failed."""
    command = ["scontrol", "requeue", job.name]
    try:
        # Slurm answers by sending SIGTERM to the whole job, and scontrol must live to report its success.
        with signals.blocked({*signals.armed, signal.SIGTERM}):
            process = subprocess.run(command, capture_output=True, text=True, timeout=min(120, timeout_seconds()))
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"`{' '.join(command)}` could not be run: {error}"
    if process.returncode != 0:
        return f"`{' '.join(command)}` failed: {(process.stderr or process.stdout).strip() or process.returncode}"
    return None
