"""Reading and writing checkpoints through Lightning."""

import contextlib
import inspect
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from lightning_envs.integration.compat.patching import inherits, shadowing, standing_in

Show = Callable[[dict[str, Any]], None]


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
    except (OSError, KeyError, ValueError, EOFError, RuntimeError, pickle.UnpicklingError):
        return -1


def loading_options(restore: Callable[..., None], *args: Any, **kwargs: Any) -> dict[str, Any]:
    given = inspect.signature(restore).bind(*args, **kwargs).arguments.get("weights_only")
    return {} if given is None else {"weights_only": given}


def is_loading(trainer: Any) -> bool:
    return bool(trainer._checkpoint_connector._loaded_checkpoint)


def is_sharded(trainer: Any) -> bool:
    """The strategy saves and loads the weights and the optimizers in its own way."""
    return inherits(type(trainer.strategy), "FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy")


def is_asynchronous(trainer: Any) -> bool:
    return inherits(type(trainer.strategy.checkpoint_io), "AsyncCheckpointIO")


def save(trainer: Any, path: str) -> None:
    _dump(trainer, path, trainer.strategy.save_checkpoint)
    if (executor := _executor_of(trainer)) is not None:
        executor.submit(bool).result()
        if (error := (plugin := trainer.strategy.checkpoint_io)._error) is not None:
            plugin._error = None
            raise error


def once_written(trainer: Any, call: Callable[[], None]) -> None:
    """Call this after a save, which an asynchronous plugin has only queued by then."""
    if (executor := _executor_of(trainer)) is not None:
        executor.submit(call)
    else:
        call()


def _executor_of(trainer: Any) -> Any:
    """An asynchronous plugin returns before it has written. Its one thread works in order, and is needed again."""
    return trainer.strategy.checkpoint_io._executor if is_asynchronous(trainer) else None


def saves_plainly(trainer: Any) -> bool:
    """Lightning would only call `torch.save`. An override may write further files, or read the one it has written."""
    owners = trainer, trainer.strategy, trainer.strategy.checkpoint_io
    savers = [getattr(type(each).save_checkpoint, "__qualname__", "") for each in owners]
    return savers == [f"{name}.save_checkpoint" for name in ("Trainer", "Strategy", "TorchCheckpointIO")]


def save_by(trainer: Any, path: str, instead: Callable[[dict[str, Any]], None]) -> None:
    """Where Lightning would only call `torch.save`, call `instead`."""
    if not saves_plainly(trainer):
        save(trainer, path)
        return
    plugin = trainer.strategy.checkpoint_io
    write = plugin.save_checkpoint

    def divert(checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        try:
            instead(checkpoint)
        except PermissionError:
            # Lightning's writer would pass over it in silence.
            raise
        except Exception:
            # Lightning has its own ways with what cannot be pickled, and names a full disk better than torch's writer.
            write(checkpoint, *args, **kwargs)

    with standing_in(plugin, "save_checkpoint", divert):
        save(trainer, path)


def dump(trainer: Any, receive: Callable[[dict[str, Any]], None]) -> None:
    """Make a checkpoint in memory, less what a sharded strategy saves in its own way. All ranks call this."""
    left_out = ("state_dict", "optimizer_states") if is_sharded(trainer) else ()

    def write(checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        receive({key: value for key, value in checkpoint.items() if key not in left_out})

    with contextlib.ExitStack() as stack:
        if left_out:
            stack.enter_context(standing_in(trainer.strategy, "optimizer_state", lambda _: {}))
        _dump(trainer, "", write)


def _dump(trainer: Any, path: str, write: Callable[..., None]) -> None:
    """A rank that fails still joins Lightning's barrier, so that the others do not wait there for ever."""
    with standing_in(trainer.strategy, "save_checkpoint", write):
        try:
            trainer.save_checkpoint(path, weights_only=False)
        except Exception:
            trainer.strategy.barrier("Trainer.save_checkpoint")
            raise


def around_save_hooks(
    trainer: Any, before: Show, between: Show, after: Show
) -> contextlib.AbstractContextManager[None]:
    """Show each checkpoint before the callbacks' `on_save_checkpoint`, then before and after the module's."""
    connector = trainer._checkpoint_connector
    make = connector.dump_checkpoint

    def showing(*args: Any, **kwargs: Any) -> dict[str, Any]:
        with _around_callbacks(trainer, "_call_callbacks_on_save_checkpoint", before, between):
            checkpoint: dict[str, Any] = make(*args, **kwargs)
        after(checkpoint)
        return checkpoint

    return standing_in(connector, "dump_checkpoint", showing)


def around_callbacks_load_hooks(trainer: Any, before: Show, after: Show) -> contextlib.AbstractContextManager[None]:
    """The module's `on_load_checkpoint` comes before them. The callbacks' and the loops' states are read after."""
    return _around_callbacks(trainer, "_call_callbacks_on_load_checkpoint", before, after)


def _around_callbacks(trainer: Any, name: str, before: Show, after: Show) -> contextlib.AbstractContextManager[None]:
    calls = sys.modules[type(trainer._checkpoint_connector).__module__].call
    call_callbacks = getattr(calls, name)

    def showing(caller: Any, checkpoint: dict[str, Any]) -> None:
        if caller is trainer:
            before(checkpoint)
        call_callbacks(caller, checkpoint)
        if caller is trainer:
            after(checkpoint)

    return shadowing(calls, name, showing)


def around_writes(
    trainer: Any, before: Callable[[str], None], after: Callable[[dict[str, Any], str], None]
) -> contextlib.AbstractContextManager[None]:
    """Tell of each checkpoint that is written, with its path."""
    write = trainer.strategy.save_checkpoint

    def telling(checkpoint: dict[str, Any], filepath: Any, *args: Any, **kwargs: Any) -> None:
        before(str(filepath))
        write(checkpoint, filepath, *args, **kwargs)
        after(checkpoint, str(filepath))

    return standing_in(trainer.strategy, "save_checkpoint", telling)


def changing_loads(
    trainer: Any, change: Callable[[dict[str, Any]], dict[str, Any]]
) -> contextlib.AbstractContextManager[None]:
    load = trainer.strategy.load_checkpoint
    return standing_in(trainer.strategy, "load_checkpoint", lambda *args, **kwargs: change(load(*args, **kwargs)))


def read_own(trainer: Any, path: str) -> Any:
    plugin = trainer.strategy.checkpoint_io
    return _trusting(getattr(plugin, "checkpoint_io", plugin).load_checkpoint, path)


def restore_own_checkpoint(restore: Callable[..., None], connector: Any, path: str) -> None:
    _trusting(restore, connector, path)


@contextlib.contextmanager
def leniently(module: Any, is_lenient: bool) -> Iterator[None]:
    """Let a checkpoint be loaded whose keys are not the module's."""
    with shadowing(module, "_strict_loading", False) if is_lenient else contextlib.nullcontext():
        yield


def restore_again(trainer: Any, path: str) -> None:
    _trusting(trainer._checkpoint_connector.restore, path)


def set_starting_path(trainer: Any, path: str | None) -> None:
    """A ModelCheckpoint never deletes the file that it takes the fit to have started from."""
    trainer._checkpoint_connector._ckpt_path = path


def _trusting(load: Callable[..., Any], *args: Any) -> Any:
    """torch would refuse the hyperparameter objects in a checkpoint that this run wrote."""
    takes_option = "weights_only" in inspect.signature(load).parameters
    return load(*args, weights_only=False) if takes_option else load(*args)
