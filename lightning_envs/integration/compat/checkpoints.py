"""Reading and writing checkpoints through Lightning."""

import contextlib
import inspect
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from lightning_envs.integration.compat.patching import inherits, shadowing


def is_hpc_checkpoint(trainer: Any, path: Any) -> bool:
    return path is not None and path == trainer._checkpoint_connector._hpc_resume_path


def global_step_of(trainer: Any, path: Any, options: dict[str, Any]) -> int:
    """Return -1 for a checkpoint that does not tell. It is loaded as Lightning would with the script's `options`."""
    load = trainer.strategy.checkpoint_io.load_checkpoint
    try:
        if os.path.isdir(path) and inherits(type(trainer.strategy), "DeepSpeedStrategy"):
            # DeepSpeed keeps Lightning's part in the model's file, and always loads that with pickle.
            folder = Path(path, Path(path, "latest").read_text().strip())
            first = min(folder.glob("*model_states.pt"))
            return int(torch.load(first, "cpu", mmap=True, weights_only=False)["global_step"])
        return int(load(os.path.join(path, "meta.pt") if os.path.isdir(path) else path, **options)["global_step"])
    except (OSError, KeyError, ValueError, pickle.UnpicklingError):
        return -1


def loading_options(restore: Callable[..., None], *args: Any, **kwargs: Any) -> dict[str, Any]:
    given = inspect.signature(restore).bind(*args, **kwargs).arguments.get("weights_only")
    return {} if given is None else {"weights_only": given}


def is_loading(trainer: Any) -> bool:
    return bool(trainer._checkpoint_connector._loaded_checkpoint)


def save(trainer: Any, path: str) -> None:
    """A rank that fails still joins Lightning's barrier, so that the others do not wait there for ever."""
    strategy, failures = trainer.strategy, []
    write = strategy.save_checkpoint

    def noting_failure(*args: Any, **kwargs: Any) -> None:
        try:
            write(*args, **kwargs)
        except (OSError, RuntimeError) as error:
            failures.append(error)

    with shadowing(strategy, "save_checkpoint", noting_failure):
        trainer.save_checkpoint(path, weights_only=False)
    if failures:
        raise failures[0]
    # An asynchronous plugin returns before it has written.
    if inherits(type(strategy.checkpoint_io), "AsyncCheckpointIO"):
        strategy.checkpoint_io.teardown()


def restore_own_checkpoint(restore: Callable[..., None], connector: Any, path: str) -> None:
    _trusting(restore, connector, path)


@contextlib.contextmanager
def leniently(module: Any, is_lenient: bool) -> Iterator[None]:
    """Let a checkpoint be loaded whose keys are not the module's."""
    with shadowing(module, "_strict_loading", False) if is_lenient else contextlib.nullcontext():
        yield


def restore_again(trainer: Any, path: str) -> None:
    _trusting(trainer._checkpoint_connector.restore, path)


def _trusting(load: Callable[..., Any], *args: Any) -> Any:
    """torch would refuse the hyperparameter objects in a checkpoint that this run wrote."""
    takes_option = "weights_only" in inspect.signature(load).parameters
    return load(*args, weights_only=False) if takes_option else load(*args)
