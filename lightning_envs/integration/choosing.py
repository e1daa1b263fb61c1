"""Which checkpoint a fit starts from. Rank 0 decides."""

import os
import warnings
from typing import Any

from lightning_envs.core.job import Job
from lightning_envs.core.log import log
from lightning_envs.integration.compat import checkpoints
from lightning_envs.resilience.checkpoints import CheckpointDirectory


def prefers_own(trainer: Any, own_path: str, own_step: int, given: Any) -> bool:
    """`given` is what Lightning was about to load."""
    own = f"this run's checkpoint {own_path} (step {own_step})"
    if given is None or checkpoints.is_hpc_checkpoint(trainer, given):
        log.info("Resuming from %s.", own)
    elif (step := checkpoints.global_step_of(trainer, given)) > own_step:
        log.info("Resuming from ckpt_path=%s (step %d), which is ahead of %s.", given, step, own)
        return False
    else:
        log.info("Resuming from %s, not from ckpt_path=%s (step %s).", own, given, "unknown" if step < 0 else step)
    return True


def explain_absence(own: CheckpointDirectory, fit_number: int, model: str, job: Job, given: Any) -> None:
    neighbours = [(directory, record) for directory in own.neighbours() if (record := directory.latest())]
    for directory, record in neighbours:
        if record["fit_number"] == fit_number and not record["retired"]:
            is_same_class = record["model"] == model
            difference = "other numeric hyperparameters" if is_same_class else f"the model class {record['model']}"
            warnings.warn(
                f"The checkpoint {directory.checkpoint_path(record['save'])} is from {difference}, so it is kept but "
                "not loaded. Pass it as ckpt_path to load it anyway.",
                stacklevel=1,
            )
    if job.attempt and given is None and not neighbours:
        log.warning(
            "Job %s was requeued, but %s has no checkpoint of this run, so training starts from the beginning. "
            "The command line and default_root_dir must be the same at every start.",
            job.name,
            os.path.dirname(own.folder),
        )
