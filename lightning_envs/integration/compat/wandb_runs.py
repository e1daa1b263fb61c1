"""Have a restarted fit's WandbLogger go on in its earlier run."""

import os
import sys
from typing import Any

from lightning_envs.core.log import log

# Arguments of `wandb.init`, and the settings in which a run keeps them.
_SETTINGS = {
    **{name: name for name in ("project", "entity", "mode", "sync_tensorboard")},
    **{name: f"run_{name}" for name in ("group", "job_type", "tags", "notes")},
    "dir": "root_dir",
}


def go_on(logger: Any, run: str) -> None:
    """For rank 0. A run that the script or a sweep has named is left alone."""
    if logger._wandb_init.get("id") or os.environ.get("WANDB_RUN_ID"):
        return
    current = getattr(sys.modules.get("wandb"), "run", None)
    if (begun := logger._experiment or current) is None:
        _open(logger, run)
    elif begun.id == run:
        return
    elif begun is current and not _is_named(begun):
        _replace(logger, begun, run)
    else:
        log.warning(
            "The script chose W&B's run %s itself, so run %s is not continued. To keep one run, pass "
            'id=lightning_envs.run_id() and resume="allow" to wandb.init.',
            begun.id,
            run,
        )


def _is_named(begun: Any) -> bool:
    """Only W&B's own record of the features in use tells a given id from a generated one."""
    try:
        return bool(begun._telemetry_obj.feature.set_init_id or begun.resumed)
    except AttributeError:
        return True


def _open(logger: Any, run: str) -> Any:
    logger._experiment, logger._id, logger._wandb_init["id"] = None, run, run
    try:
        return logger.experiment
    except Exception as error:
        log.warning("W&B's run %s cannot be continued, so a new one begins: %s", run, error)
        logger._id = logger._wandb_init["id"] = None
        return logger.experiment


def _replace(logger: Any, begun: Any, run: str) -> None:
    """The script called `wandb.init`, or used the logger before the fit, say to watch the model."""
    config, watching = begun.config.as_dict(), getattr(begun, "_torch_history", None)
    config.pop("_wandb", None)
    logger._wandb_init.update({name: getattr(begun.settings, setting) for name, setting in _SETTINGS.items()})
    # Online, the run has its name already, and `begun` may have a random one.
    logger._wandb_init["name"] = begun.settings.run_name if begun.offline else None
    begun.finish()
    continued = _open(logger, run)
    continued.config.update(config, allow_val_change=True)
    continued._torch_history = watching
    _forward(begun.config, continued.config)
    _forward(begun, continued)


def _forward(finished: object, successor: object) -> None:
    """The script may have kept objects of the first run, which would refuse to log now."""
    methods = {
        "__getattribute__": lambda _, name: getattr(successor, name),
        "__setattr__": lambda _, name, value: setattr(successor, name, value),
    }
    object.__setattr__(finished, "__class__", type(type(finished).__name__, (type(finished),), methods))
