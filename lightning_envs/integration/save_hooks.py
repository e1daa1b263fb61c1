"""The script's `on_save_checkpoint` hooks, during a save of ours.

They must run, since they may add what a resume needs. But they were written for the script's own checkpoints: they may
also export the model, or trim the file down to what inference needs. The script's load may count on their changes to
the weights, so those stay, and the weights as they were are kept beside them.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch

from lightning_envs.core.log import log
from lightning_envs.integration.compat import callbacks, checkpoints
from lightning_envs.resilience import model_state, plain
from lightning_envs.session import session

# While the hooks run, the checkpoint has this key.
_MARK = "lightning_envs"
_ORIGINALS = "lightning_envs: original weights"
_HOOK = "on_save_checkpoint"


@contextlib.contextmanager
def saving(trainer: Any, *, follows_the_scripts: bool) -> Iterator[None]:
    """Surround a save. The model is left as it was, and the checkpoint with all that a resume needs."""
    module = trainer.lightning_module
    if not any(callbacks.is_the_scripts(each, _HOOK) for each in (*trainer.callbacks, module)):
        yield
        return
    whole: dict[str, Any] = {}

    def before(checkpoint: dict[str, Any]) -> None:
        # Hyperparameters that a hook removes may be unfit to save, and the script makes them again.
        whole.update({key: copy.copy(each) for key, each in checkpoint.items() if "hyper_parameters" not in key})
        checkpoint[_MARK] = True

    def after(checkpoint: dict[str, Any]) -> None:
        checkpoint.pop(_MARK, None)
        if not follows_the_scripts and all(key in whole or "hyper_parameters" in key for key in checkpoint):
            _warn_of_exports(trainer)
        weights, left = whole.pop("state_dict"), checkpoint.setdefault("state_dict", {})
        checkpoint.update({key: each for key, each in whole.items() if _is_missing(checkpoint.get(key))})
        if not checkpoints.is_sharded(trainer) and (originals := _originals(module, weights, left)) is not None:
            checkpoint[_ORIGINALS] = originals

    modes = model_state.modes(module)
    buffers = {name: each.clone() for name, each in model_state.small_buffers(module).items()}
    try:
        with checkpoints.around_hooks(trainer, before, after):
            yield
    finally:
        model_state.set_modes(module, modes)
        model_state.set_buffers(module, buffers)


@contextlib.contextmanager
def loading(trainer: Any) -> Iterator[None]:
    """Surround Lightning's load of a save."""
    module, originals = trainer.lightning_module, {}

    def take_originals(checkpoint: dict[str, Any]) -> dict[str, Any]:
        if _ORIGINALS in checkpoint:
            originals.update(checkpoint.pop(_ORIGINALS))
            stack.enter_context(checkpoints.leniently(module, True))
        return checkpoint

    with contextlib.ExitStack() as stack, checkpoints.changing_loads(trainer, take_originals):
        yield
    for name, tensor in model_state.tensors(module).items():
        if name in originals:
            plain.fill(tensor, originals[name])


def _originals(module: torch.nn.Module, weights: dict[str, Any], left: Any) -> dict[str, Any] | None:
    """None if the hooks have changed no weight, or also an entry that only the script's own load can put back."""
    left, tensors = left if isinstance(left, dict) else {}, model_state.tensors(module)
    changed = {name: each for name, each in weights.items() if left.get(name) is not each}
    if not changed or not changed.keys() <= tensors.keys():
        return None
    # Frozen ones that were removed may be huge, and the script loads them from elsewhere.
    present = {*left, *map(id, left.values())}
    return {name: each for name, each in changed.items() if tensors[name].requires_grad or {name, id(each)} & present}


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, dict | list) and not value)


def _warn_of_exports(trainer: Any) -> None:
    """Hooks that add nothing to the checkpoint are likely to write files, which are meant to go with the best one."""
    if trainer.is_global_zero and callbacks.keeps_the_best(trainer) and session().first_time("exports"):
        log.warning(
            "%s is also called for the saves that this run resumes from. If it writes files of its own, they will not "
            "match the best checkpoint, unless it begins with `if %r in checkpoint: return`.",
            *(_HOOK, _MARK),
        )
