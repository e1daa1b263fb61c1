"""A SkyPilot task, whose id outlives the recoveries of a managed job."""

from lightning_envs.core import variables
from lightning_envs.core.job import Job
from lightning_envs.core.variables import Environ
from lightning_envs.schedulers.base import RESTART_STATUS, Scheduler


class SkyPilot(Scheduler):
    # On Slurm or Kubernetes, their job is only the cluster that the task runs on.
    depth = 60
    requeue_status = RESTART_STATUS
    _status_needs = f"a managed job with `recover_on_exit_codes: [{RESTART_STATUS}]` or `max_restarts_on_errors`"
    _submission = "sky jobs launch --env {} TASK.yaml"
    _variable_prefixes = ("SKY", "RAY_")

    def read(self, environ: Environ) -> Job | None:
        return Job(name) if (name := variables.text(environ, "SKYPILOT_TASK_ID")) else None
