"""An Azure ML job, which starts again under its id after a low-priority node is taken away."""

from lightning_envs.core import variables
from lightning_envs.core.job import Job
from lightning_envs.core.variables import Environ
from lightning_envs.schedulers.base import Scheduler


class AzureML(Scheduler):
    depth = 20
    _why_no_requeue = "Azure ML starts a job again only after a pre-emption"
    _variable_prefixes = ("AZUREML_", "AZ_", "MLFLOW_TRACKING_TOKEN")

    def read(self, environ: Environ) -> Job | None:
        return Job(name) if (name := variables.text(environ, "AZUREML_RUN_ID")) else None
