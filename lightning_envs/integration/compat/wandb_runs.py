"""Have a restarted fit's WandbLogger go on in its earlier run."""

import os
import sys
from typing import Any

from lightning_envs.core.log import log


def go_on(logger: Any, run: str) -> None:
    """For rank 0. A run that the script or a sweep has named is left alone."""
    if logger._wandb_init.get("id") or os.environ.get("WANDB_RUN_ID"):
        return
    current = getattr(sys.modules.get("wandb"), "run", None)
    if (begun := logger._experiment or current) is None:
        _open(logger, run)
    elif begun.id == run or getattr(begun, "disabled", False):
        return
    elif begun is current and (settings := _settings_to_go_on_with(begun)) is not None:
        logger._wandb_init = {"resume": "allow", "settings": settings, "sync_tensorboard": settings.sync_tensorboard}
        _replace(logger, begun, run)
    else:
        log.warning(
            "The script chose W&B's run %s itself, so run %s is not continued. To keep one run, pass "
            'id=lightning_envs.run_id() and resume="allow" to wandb.init.',
            begun.id,
            run,
        )


def _settings_to_go_on_with(begun: Any) -> Any:
    """All of the script's, such as its server. None if it named the run, or on a W&B that we do not know."""
    try:
        # Only W&B's own record of the features in use tells a given id from a generated one.
        if begun._telemetry_obj.feature.set_init_id or begun.resumed:
            return None
        # Online, the earlier run has its name already, and this one may have a random one.
        own = ("run_id", "x_start_time") if begun.offline else ("run_id", "x_start_time", "run_name")
        return begun.settings.model_copy(update=dict.fromkeys(own))
    except AttributeError:
        return None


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
