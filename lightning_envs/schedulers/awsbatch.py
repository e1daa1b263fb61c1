"""A job of AWS Batch, which its retry strategy runs again."""

from lightning_envs.core import variables
from lightning_envs.core.job import Job
from lightning_envs.core.variables import Environ
from lightning_envs.schedulers.base import RESTART_STATUS, Scheduler


class Batch(Scheduler):
    depth = 20
    requeue_status = RESTART_STATUS
    _status_needs = "a `retryStrategy` with attempts left"
    _counts_attempts = True
    _variable_prefixes = ("AWS_", "ECS_")

    def read(self, environ: Environ) -> Job | None:
        # A node's id is `JOB#NODE`, and an array task's `JOB:INDEX`.
        if not (name := environ.get("AWS_BATCH_JOB_ID", "").strip().partition("#")[0]):
            return None
        task = variables.integer(environ, "AWS_BATCH_JOB_ARRAY_INDEX")
        attempt = (variables.integer(environ, "AWS_BATCH_JOB_ATTEMPT", 1) or 1) - 1
        if task is None:
            return Job(name, attempt)
        array = name.partition(":")[0]
        return Job(f"{array}:{task}", attempt, array=array, task=task)
