"""The script's `on_save_checkpoint` hooks, during a save of ours.

They must run, since they may add what a resume needs. But they were written for the script's own checkpoints: they may
also export the model, or trim the file down to what inference needs.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from lightning_envs.core.log import log
from lightning_envs.integration.compat import callbacks, checkpoints
from lightning_envs.resilience import model_state
from lightning_envs.session import session

# While the hooks run, the checkpoint has this key.
_MARK = "lightning_envs"
_SAVE, _LOAD = "on_save_checkpoint", "on_load_checkpoint"


def is_one_way(trainer: Any) -> bool:
    """No hook undoes what the script's do to the weights in a checkpoint."""
    return _has_hooks(trainer) and not _has_load_hooks(trainer) and not checkpoints.is_sharded(trainer)


@contextlib.contextmanager
def contained(trainer: Any, *, follows_the_scripts: bool) -> Iterator[None]:
    """Surround a save. The model is left as it was, and the checkpoint with all that a resume needs."""
    if not _has_hooks(trainer):
        yield
        return
    whole: dict[str, Any] = {}

    def before(checkpoint: dict[str, Any]) -> None:
        whole.update(checkpoint, state_dict=copy.copy(checkpoint["state_dict"]))
        checkpoint[_MARK] = True

    def after(checkpoint: dict[str, Any]) -> None:
        checkpoint.pop(_MARK, None)
        if checkpoint.keys() <= whole.keys() and not follows_the_scripts:
            _warn_of_exports(trainer)
        _put_back(trainer, whole, checkpoint)

    module = trainer.lightning_module
    modes = model_state.modes(module)
    buffers = {name: each.clone() for name, each in model_state.small_buffers(module).items()}
    try:
        with checkpoints.around_hooks(trainer, before, after):
            yield
    finally:
        model_state.set_modes(module, modes)
        model_state.set_buffers(module, buffers)


def _put_back(trainer: Any, whole: dict[str, Any], checkpoint: dict[str, Any]) -> None:
    """Hyperparameters and frozen weights stay out. They may be huge, and the script makes them again."""
    for key, value in whole.items():
        if key != "state_dict" and "hyper_parameters" not in key:
            checkpoint.setdefault(key, value)
    if is_one_way(trainer):
        for name in model_state.untrained_names(trainer.lightning_module) - set(checkpoint.get("state_dict", ())):
            whole["state_dict"].pop(name, None)
        checkpoint["state_dict"] = whole["state_dict"]


def _warn_of_exports(trainer: Any) -> None:
    """Hooks that add nothing to the checkpoint are likely to write files, which are meant to go with the best one."""
    if trainer.is_global_zero and callbacks.keeps_the_best(trainer) and session().first_time("exports"):
        log.warning(
            "%s is also called for the saves that this run resumes from. If it writes files of its own, they will not "
            "match the best checkpoint, unless it begins with `if %r in checkpoint: return`.",
            *(_SAVE, _MARK),
        )


def _has_hooks(trainer: Any) -> bool:
    return any(callbacks.is_the_scripts(each, _SAVE) for each in (*trainer.callbacks, trainer.lightning_module))


def _has_load_hooks(trainer: Any) -> bool:
    return any(callbacks.overrides(each, _LOAD) for each in (*trainer.callbacks, trainer.lightning_module))
