"""A SageMaker training job, which managed spot training starts again under its name."""

import os

from lightning_envs.core import variables
from lightning_envs.core.job import Job
from lightning_envs.core.variables import Environ
from lightning_envs.schedulers.base import Scheduler

# The only folder that comes back with the job.
_KEPT = "/opt/ml/checkpoints"


class SageMaker(Scheduler):
    depth = 20
    _why_no_requeue = "SageMaker starts a job again only after a spot interruption"
    _variable_prefixes = ("SM_", "AWS_")

    def read(self, environ: Environ) -> Job | None:
        if (name := variables.text(environ, "TRAINING_JOB_NAME")) is None:
            return None
        if not any(variables.text(environ, mark) for mark in ("TRAINING_JOB_ARN", "SM_HOSTS")):
            return None
        return Job(name, submit_folder=_KEPT if os.path.isdir(_KEPT) else None)
