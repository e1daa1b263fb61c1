"""The owners of a fit's hooks, and what Lightning's own callbacks leave out of a checkpoint."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from lightning_envs.integration.compat.patching import inherits, standing_in

_OF_MODEL_CHECKPOINT = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")
# Lightning forgets these if the folder has changed.
_BEST_MODELS = ("current_score", "best_model_score", "best_k_models", "kth_best_model_path", "kth_value")
# Their hooks change nothing that training depends on.
_ONLOOKERS = ("ProgressBar", "ModelSummary", "Timer", "Checkpoint", "PreemptionHooks")


def owners(trainer: Any) -> dict[str, Any]:
    """The callbacks and the module, in the order in which their hooks run, by names that hold from start to start."""
    found: dict[str, Any] = {}
    for callback in trainer.callbacks:
        if not _is_onlooker(callback):
            found[_next_name(found, callback)] = callback
    return {**found, "module": trainer.lightning_module}


def progress_bars(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if inherits(type(each), "ProgressBar") and _is_onlooker(each)]


def overrides(owner: Any, *hooks: str) -> bool:
    bases = [cls for cls in type(owner).__mro__ if cls.__name__ in ("Callback", "ModelHooks")]
    return any(
        getattr(hook := getattr(owner, name, None), "__func__", hook) is not getattr(bases[-1], name, None)
        for name in hooks
        if bases
    )


def is_the_scripts(owner: Any, hook: str) -> bool:
    return not str(getattr(getattr(owner, hook), "__module__", "")).startswith(("lightning.", "pytorch_lightning."))


def call(trainer: Any, owner: Any, hook: str) -> None:
    module = trainer.lightning_module
    outer, module._current_fx_name = module._current_fx_name, hook
    try:
        getattr(owner, hook)(*(() if owner is module else (trainer, module)))
    finally:
        module._current_fx_name = outer


@contextlib.contextmanager
def around_each(trainer: Any, hook: str, around: Callable[[Any], AbstractContextManager[None]]) -> Iterator[None]:
    """Surround each owner's call of the hook. Lightning tells its profiler of each, in their order."""
    profile = trainer.profiler.profile
    waiting = [*(each for each in trainer.callbacks if callable(getattr(each, hook, None))), trainer.lightning_module]

    @contextlib.contextmanager
    def surround(action: str) -> Iterator[None]:
        is_next = action.endswith(f".{hook}") and bool(waiting)
        with around(waiting.pop(0)) if is_next else contextlib.nullcontext(), profile(action):
            yield

    with standing_in(trainer.profiler, "profile", surround):
        yield


def model_checkpoint_states(trainer: Any) -> dict[str, dict[str, Any]]:
    names = (*_OF_MODEL_CHECKPOINT, *_BEST_MODELS)
    return {
        each.state_key: {name: copy.copy(getattr(each, name)) for name in names if hasattr(each, name)}
        for each in _model_checkpoints(trainer)
    }


def set_model_checkpoint_states(trainer: Any, saved: dict[str, dict[str, Any]]) -> None:
    for callback in _model_checkpoints(trainer):
        state = saved.get(callback.state_key, {})
        # Or a model that was moved away would keep better ones from being saved.
        if not all("://" in path or os.path.exists(path) for path in state.get("best_k_models", ())):
            state = {name: value for name, value in state.items() if name not in _BEST_MODELS}
        vars(callback).update(state)


def kept_files(trainer: Any) -> set[str]:
    """The files that the ModelCheckpoints count on."""
    return {
        str(path)
        for each in _model_checkpoints(trainer)
        for path in (each.best_model_path, each.last_model_path, *each.best_k_models)
        if path
    }


def keeps_the_best(trainer: Any) -> bool:
    return any(each.monitor is not None for each in _model_checkpoints(trainer))


def outputs(trainer: Any) -> list[object]:
    """Where the script has told its checkpoints and logs to go. Call this before the fit's set-up."""
    names = [getattr(each, name) for each in _model_checkpoints(trainer) for name in ("dirpath", "filename")]
    names += [vars(each).get(name) for each in trainer.loggers for name in ("_name", "_version", "_root_dir")]
    return [name for name in names if isinstance(name, str | os.PathLike)]


def rewind_pruned_layers(trainer: Any) -> None:
    """Once ModelPruning has done this, its copy of the first weights shares their memory, which later rewinds show."""
    for callback in trainer.callbacks:
        if inherits(type(callback), "ModelPruning") and callback._original_layers:
            callback.apply_lottery_ticket_hypothesis()


def allow_saved_config(trainer: Any) -> None:
    """LightningCLI would refuse the config that it wrote at the run's first start."""
    for callback in trainer.callbacks:
        if inherits(type(callback), "SaveConfigCallback"):
            callback.overwrite = True


def _model_checkpoints(trainer: Any) -> list[Any]:
    return [each for each in trainer.callbacks if inherits(type(each), "ModelCheckpoint")]


def _is_onlooker(callback: Any) -> bool:
    """A script's subclass of a checkpoint callback may do anything, such as averaging weights."""
    is_stock = type(callback).__module__.startswith(("lightning", "pytorch_lightning"))
    return inherits(type(callback), "ProgressBar") or (is_stock and inherits(type(callback), *_ONLOOKERS))


def _next_name(found: dict[str, Any], callback: Any) -> str:
    name = type(callback).__name__
    return f"{name} {sum(type(each).__name__ == name for each in found.values()) + 1}"
