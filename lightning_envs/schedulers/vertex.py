"""A custom job of Vertex AI, which restarts a replica that fails or is maintained."""

import re

from lightning_envs.core import variables
from lightning_envs.core.job import Job
from lightning_envs.core.variables import Environ
from lightning_envs.schedulers.base import RESTART_STATUS, Scheduler


class Vertex(Scheduler):
    depth = 20
    requeue_status = RESTART_STATUS
    _status_needs = "restarts left, of which Vertex AI allows a few"
    _variable_prefixes = ("CLUSTER_SPEC", "TF_CONFIG", "KUBERNETES_")

    def read(self, environ: Environ) -> Job | None:
        if (name := variables.text(environ, "CLOUD_ML_JOB_ID")) is None:
            return None
        # The trials of a tuning job share its id.
        in_the_spec = re.search(r'"trial"\s*:\s*"?([0-9]{1,9})', environ.get("CLUSTER_SPEC", ""))
        trial = variables.integer(environ, "CLOUD_ML_TRIAL_ID") or (int(in_the_spec[1]) if in_the_spec else None)
        return Job(f"{name}-{trial}", array=name, task=trial) if trial else Job(name)
