"""The script's `on_save_checkpoint` hooks, during a save of ours.

They must run, since they may add what a resume needs. But they were written for the script's own checkpoints: they may
also export the model, or trim the file down to what inference needs. The script's load may count on their changes, so
those stay, and what they changed is kept beside them as it was.
"""

import contextlib
import io
import pickle
from collections.abc import Iterator
from typing import Any

import torch

from lightning_envs.core.log import log
from lightning_envs.integration.compat import callbacks, checkpoints
from lightning_envs.resilience import difference, model_state
from lightning_envs.resilience.backup import Backup
from lightning_envs.session import session

# While the script's hooks save or load for us, the checkpoint has this key.
MARK = "lightning_envs"
WEIGHTS = "lightning_envs: original weights"
# Of these, "state_dict" is as the callbacks left it to the module's hook.
ENTRIES = "lightning_envs: original entries"
_HOOK = "on_save_checkpoint"
FAILED = f"{_HOOK} raised"
_ADVICE = f"begins with `if {MARK!r} in checkpoint: return`"


def training_entries(trainer: Any) -> list[str]:
    """Those that Lightning reads after the load hooks. A sharded strategy has loaded the optimizers by then."""
    return ["loops", "callbacks", "lr_schedulers", *["optimizer_states"] * (not checkpoints.is_sharded(trainer))]


@contextlib.contextmanager
def saving(trainer: Any, *, warns_of_exports: bool) -> Iterator[None]:
    """Surround a save. The model is left as it was, and the checkpoint with all that a resume needs."""
    module = trainer.lightning_module
    owners = [each for each in (*trainer.callbacks, module) if callbacks.is_the_scripts(each, _HOOK)]
    if not owners:
        yield
        return
    backup = Backup(module, trainer.optimizers, owners, with_weights=not checkpoints.is_sharded(trainer))
    edits = _Edits(trainer, backup, warns_of_exports=warns_of_exports)
    try:
        with checkpoints.around_save_hooks(trainer, edits.before, edits.between, edits.after):
            yield
    except Exception as error:
        if edits.are_under_way:
            raise RuntimeError(f"{FAILED} {error!r}") from error
        raise
    finally:
        is_changed, is_undone = bool(backup.changes()), backup.put_back()
        if is_changed and trainer.is_global_zero and session().first_time("changed weights"):
            log.warning(
                "%s has changed the model's own weights in a save that this run resumes from. They %s put back, and "
                "training may differ from stock Lightning's unless the hook %s.",
                *(_HOOK, "were" if is_undone else "cannot be", _ADVICE),
            )


class _Edits:
    """What the hooks do to one checkpoint: first the callbacks', then the module's."""

    def __init__(self, trainer: Any, backup: Backup, *, warns_of_exports: bool) -> None:
        self._trainer = trainer
        self._backup = backup
        self._warns_of_exports = warns_of_exports
        self._first: dict[str, Any] = {}
        self._second: dict[str, Any] = {}
        self.are_under_way = False

    def before(self, checkpoint: dict[str, Any]) -> None:
        self._first, self.are_under_way = _copied(checkpoint), True
        checkpoint[MARK] = True

    def between(self, checkpoint: dict[str, Any]) -> None:
        self._second = _copied(checkpoint)

    def after(self, checkpoint: dict[str, Any]) -> None:
        self.are_under_way = False
        checkpoint.pop(MARK, None)
        has_added = not all(key in self._first or "hyper_parameters" in key for key in checkpoint)
        if self._warns_of_exports and not has_added:
            _warn_of_exports(self._trainer)
        checkpoint.setdefault("state_dict", {})
        entries = self._keep_entries(checkpoint)
        if not checkpoints.is_sharded(self._trainer):
            # What a hook has added may say that the weights are the changed ones.
            of_the_model = {} if has_added else self._backup.weights_to_put_back()
            weights = self._original_weights(checkpoint["state_dict"], of_the_model)
            checkpoint.update({} if weights is None else {WEIGHTS: weights})
            entries |= self._callbacks_weights(checkpoint["state_dict"])
        checkpoint.update({ENTRIES: entries} if entries else {})

    def _keep_entries(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Put back those that were removed, and return the originals of those that were changed."""
        originals, training = {}, training_entries(self._trainer)
        for key, original in {**self._second, **self._first}.items():
            if key == "state_dict" or difference.is_same(checkpoint.get(key), original):
                continue
            if _is_missing(checkpoint.get(key)) and _can_be_saved(original):
                checkpoint[key] = original
            elif key in training:
                originals[key] = _fit_to_save(original)
                checkpoint.setdefault(key, type(original)())
        return originals

    def _original_weights(self, left: Any, of_the_model: dict[str, torch.Tensor]) -> dict[str, Any] | None:
        """None if the hooks have changed no weight, or also an entry that only the script's own load can put back."""
        left, tensors = left if isinstance(left, dict) else {}, model_state.tensors(self._trainer.lightning_module)
        changed = {name: each for name, each in self._first["state_dict"].items() if left.get(name) is not each}
        changed |= of_the_model
        if not changed or not changed.keys() <= tensors.keys():
            return None
        # Frozen ones that were removed may be huge, and the script loads them from elsewhere.
        present = {*left, *map(id, left.values())}
        return {n: each for n, each in changed.items() if tensors[n].requires_grad or {n, id(each)} & present}

    def _callbacks_weights(self, left: Any) -> dict[str, Any]:
        """A callback may have put averaged weights there, and counts on finding them again."""
        theirs = self._second.get("state_dict")
        is_safe = (
            not theirs or difference.is_same(theirs, self._first["state_dict"]) or difference.is_same(theirs, left)
        )
        return {} if is_safe else {"state_dict": theirs}


def _copied(checkpoint: dict[str, Any]) -> dict[str, Any]:
    # Hyperparameters that a hook removes may be unfit to save, and the script makes them again.
    return {k: difference.copied(each) for k, each in checkpoint.items() if k != MARK and "hyper_parameters" not in k}


def _is_missing(value: object) -> bool:
    return value is None or (isinstance(value, dict | list) and not value)


class _TrialPickler(pickle.Pickler):
    def persistent_id(self, value: object) -> int | None:
        return 0 if isinstance(value, torch.Tensor) else None


def _can_be_saved(value: object) -> bool:
    try:
        _TrialPickler(io.BytesIO()).dump(value)
    except Exception:
        # What it raises is up to the object.
        return False
    return True


def _fit_to_save(value: Any) -> Any:
    """Less the keys whose values cannot be pickled, such as a lambda, which may be why the hook removes them."""
    if type(value) is list:
        return list(map(_fit_to_save, value))
    if not isinstance(value, dict) or _can_be_saved(value):
        return value
    return {key: part for key, each in value.items() if _can_be_saved(part := _fit_to_save(each))}


def _warn_of_exports(trainer: Any) -> None:
    """Hooks that add nothing to the checkpoint are likely to write files, which are meant to go with the best one."""
    if trainer.is_global_zero and callbacks.keeps_the_best(trainer) and session().first_time("exports"):
        log.warning(
            "%s is also called for the saves that this run resumes from. If it writes files of its own, they will not "
            "match the best checkpoint, unless it %s.",
            *(_HOOK, _ADVICE),
        )
