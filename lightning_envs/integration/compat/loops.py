"""Where the fit loop is, and how to put it there again."""

import contextlib
import math
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from lightning_envs.integration.compat.patching import inherits, standing_in


def is_accumulating(trainer: Any) -> bool:
    # DeepSpeed counts its batches across epochs, where Lightning begins anew.
    if inherits(type(engine := trainer.strategy.model), "DeepSpeedEngine"):
        return bool(engine.micro_steps % engine.gradient_accumulation_steps())
    return bool(trainer.accumulate_grad_batches != 1 and trainer.fit_loop.epoch_loop._should_accumulate())


def batches_done(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.current.ready)


def seconds_to_go(trainer: Any, seconds_a_batch: float) -> float:
    """Until the nearest of `max_epochs`, `max_steps` and `max_time`; infinite if none of them tells."""
    limits = [each.time_remaining() for each in trainer.callbacks if inherits(type(each), "Timer")]
    if trainer.max_epochs not in (None, -1):
        epochs = trainer.max_epochs - trainer.current_epoch
        limits.append((epochs * trainer.num_training_batches - batches_done(trainer)) * seconds_a_batch)
    if trainer.max_steps != -1:
        batches_a_step = trainer.accumulate_grad_batches / max(1, len(trainer.optimizers))
        limits.append((trainer.max_steps - trainer.global_step) * batches_a_step * seconds_a_batch)
    return float(min((each for each in limits if each is not None), default=math.inf))


def set_batches_done(trainer: Any, count: int) -> None:
    current = trainer.fit_loop.epoch_loop.batch_progress.current
    current.ready = current.started = current.processed = current.completed = count


def validation_batches_logged(trainer: Any) -> dict[int, int]:
    """By loader: the step that loggers are given for its next batch."""
    return dict(trainer.fit_loop.epoch_loop.val_loop._seen_batches_per_dataloader)


def around_opening_hooks(trainer: Any, around: Callable[[], Any]) -> AbstractContextManager[None]:
    """Surround the hooks with which a validation begins. `around` makes a context manager."""
    val_loop = trainer.fit_loop.epoch_loop.val_loop
    start = val_loop.on_run_start

    def surrounded() -> None:
        with around():
            start()

    return standing_in(val_loop, "on_run_start", surrounded)


def progress(trainer: Any) -> dict[str, Any]:
    fit_loop, val_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop.val_loop
    return {
        "epochs": fit_loop.epoch_progress.state_dict(),
        "epoch": fit_loop.epoch_loop.state_dict(),
        # True throughout the first epoch after a resume of Lightning's own.
        "restarting": fit_loop._restarting,
        "reloaded": (fit_loop._last_train_dl_reload_epoch, val_loop._last_val_dl_reload_epoch),
        "validated": (val_loop._has_run, validation_batches_logged(trainer)),
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "should_stop": bool(trainer.should_stop),
    }


def enter_mid_epoch(trainer: Any, saved: dict[str, Any], *, validates_first: bool) -> None:
    """Call this before the fit loop runs, and `set_progress` before its first batch.

    Lightning guesses where a checkpoint was taken, and then skips or repeats parts of a step. We know where.
    """
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    _load_progress(trainer, saved)
    fit_loop._restarting = True
    epoch_loop.val_loop._has_run = False
    # Besides guessing, it would warn that the loaders cannot be resumed.
    epoch_loop.reset = _nothing
    if validates_first and epoch_loop.max_steps == trainer.global_step:
        # Or Lightning would return at once, without the last validation.
        epoch_loop._lightning_envs_max_steps = epoch_loop.max_steps
        epoch_loop.max_steps += 1


def leave_restart(trainer: Any) -> None:
    """Undo what `enter_mid_epoch` did to get the loops to their first batch."""
    epoch_loop = trainer.fit_loop.epoch_loop
    vars(epoch_loop).pop("reset", None)
    epoch_loop.max_steps = vars(epoch_loop).pop("_lightning_envs_max_steps", epoch_loop.max_steps)


def set_progress(trainer: Any, saved: dict[str, Any]) -> None:
    fit_loop, epoch_loop, val_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.fit_loop.epoch_loop.val_loop
    leave_restart(trainer)
    _load_progress(trainer, saved)
    for loop in (fit_loop, epoch_loop, val_loop, epoch_loop.automatic_optimization, epoch_loop.manual_optimization):
        getattr(loop, "on_iteration_done", _nothing)()
        loop._restarting = False
    fit_loop._restarting = saved["restarting"]
    val_loop._has_run, logged = saved["validated"]
    val_loop._seen_batches_per_dataloader.update(logged)
    trainer.accumulate_grad_batches, trainer.should_stop = saved["accumulate_grad_batches"], saved["should_stop"]


def _load_progress(trainer: Any, saved: dict[str, Any]) -> None:
    fit_loop = trainer.fit_loop
    fit_loop.epoch_progress.load_state_dict(saved["epochs"])
    fit_loop.epoch_loop.load_state_dict(saved["epoch"])
    fit_loop._last_train_dl_reload_epoch, fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch = saved["reloaded"]


def _nothing() -> None:
    pass


@contextlib.contextmanager
def in_epoch(trainer: Any, epoch: int) -> Iterator[None]:
    """Have `trainer.current_epoch` say `epoch`."""
    current = trainer.fit_loop.epoch_progress.current
    actual = current.processed, current.completed
    current.processed = current.completed = epoch
    try:
        yield
    finally:
        current.processed, current.completed = actual


def sigterm_exit(trainer: Any, status: int = 128 + signal.SIGTERM) -> BaseException:
    """Scripts look for Lightning's own flag and exception, which by itself has the exit status 0."""
    connector = trainer._signal_connector
    connector.received_sigterm = True
    package = type(connector).__module__.removesuffix(".trainer.connectors.signal_connector")
    exception: BaseException = sys.modules[f"{package}.utilities.exceptions"].SIGTERMException(status)
    return exception
