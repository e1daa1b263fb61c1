"""Reading and writing checkpoints through Lightning."""

import inspect
import os
from collections.abc import Callable
from typing import Any

from lightning_envs.integration.compat.patching import inherits


def is_hpc_checkpoint(trainer: Any, path: Any) -> bool:
    return path is not None and path == trainer._checkpoint_connector._hpc_resume_path


def global_step_of(trainer: Any, path: Any) -> int:
    """Return -1 for a checkpoint that does not tell without being loaded into the model."""
    if os.path.isdir(path):
        path = os.path.join(path, "meta.pt")
    try:
        return int(_trusting(trainer.strategy.checkpoint_io.load_checkpoint, path)["global_step"])
    except (FileNotFoundError, KeyError):
        return -1


def restore_own_checkpoint(restore: Callable[..., None], connector: Any, path: str) -> None:
    _trusting(restore, connector, path)


def restore_again(trainer: Any, path: str) -> None:
    _trusting(trainer._checkpoint_connector.restore, path)


def _trusting(load: Callable[..., Any], *args: Any) -> Any:
    """torch would refuse the hyperparameter objects in a checkpoint that this run wrote or was told to load."""
    takes_option = "weights_only" in inspect.signature(load).parameters
    return load(*args, weights_only=False) if takes_option else load(*args)


def wait_for_checkpoint(trainer: Any) -> None:
    """An asynchronous plugin returns before it has written."""
    plugin = trainer.strategy.checkpoint_io
    if inherits(type(plugin), "AsyncCheckpointIO"):
        plugin.teardown()
