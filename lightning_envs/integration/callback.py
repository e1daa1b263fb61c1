"""The pre-emption callback, and the places in Lightning's loops that no hook of a callback reaches."""

import signal
import threading
from collections.abc import Callable
from typing import Any

import torch

from lightning_envs.api.sharing import run_id
from lightning_envs.integration import patches, shape
from lightning_envs.integration.compat import checkpoints, loaders, loops, patching
from lightning_envs.integration.fit import FINISHED, STEP, VALIDATION, Fit
from lightning_envs.resilience import workers
from lightning_envs.resilience.guard import Guard
from lightning_envs.resilience.signals import blocked
from lightning_envs.session import session

# Boundaries are numbered by training batch, with room between two for a validation's batches.
_A_BATCH = 2**30


def prepare(package: str) -> int | None:
    """Take the requeue signal for the Trainer that is being built, and return it; or return None to stay out."""
    arrangement = session().latest_arrangement if patches.is_attached(package) else None
    if (
        arrangement is None
        or arrangement.plan.alone
        or arrangement.request.in_helper
        or not getattr(arrangement.environment, "auto_requeue", True)
        or session().job() is None
        or not _wrap_loops(package)
    ):
        session().signals.disarm()
        return None
    number = int(getattr(arrangement.environment, "requeue_signal", signal.SIGUSR1))
    session().signals.arm(number)
    workers.protect(lambda: session().signals)
    arrangement.handles_preemption = True
    return number


class PreemptionHooks:
    """Saves at the next boundary after a signal, requeues the job, and resumes it."""

    def __init__(self, requeue_signal: int) -> None:
        self._requeue_signal = requeue_signal
        self._fit: Fit | None = None
        self._boundary = 0
        self._validation_batches = 0
        # What is left to do, before the first batch, to carry on from a checkpoint of ours.
        self._finish_resuming: Callable[[], bool] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(PreemptionHooks(self._requeue_signal))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._boundary = 0
        if self._fit is not None:
            self._fit.guard.watch(str(self._fit.number))

    def on_validation_batch_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._validation_batches += 1
        self._at_boundary(trainer, self._boundary + self._validation_batches, VALIDATION)

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # Ranks may have different numbers of batches, and must not go on to reduce their metrics.
        self._at_boundary(trainer, self._boundary + _A_BATCH - 1, VALIDATION)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            self._fit.guard.close()
            self._fit.finish()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit is not None:
            if signal.SIGTERM in session().signals.received:
                raise loops.sigterm_exit(trainer)
            self._fit.retire_at_exit()
        self._end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        session().signals.received.difference_update(session().signals.held_back)
        self._end()

    def _begin(self, trainer: Any) -> Fit | None:
        # A Tuner's fit ends without any hook.
        self._end()
        arrangement = patches.arrangement_of(trainer.strategy)
        job = session().job()
        if trainer.state.fn != "fit" or threading.current_thread() is not threading.main_thread():
            return None
        if arrangement is None or not arrangement.handles_preemption or job is None:
            session().signals.disarm()
            return None
        # The script may have installed a handler since the Trainer was built.
        session().signals.arm(self._requeue_signal)
        session().signals.hold_back_submitit()
        is_parallel = trainer.world_size > 1 and arrangement.request.strategy is not shape.Strategy.SINGLE
        rendezvous = session().held(session().requested_launch()) if is_parallel else None
        guard = Guard(session().signals, session().scheduler(), job, rendezvous)
        self._fit = Fit(trainer, guard, rendezvous.run_id if rendezvous else run_id())
        return self._fit

    def _end(self) -> None:
        if self._fit is not None:
            self._fit.guard.close()
            self._fit = self._finish_resuming = None
            session().signals.release_submitit()

    def _before_batch(self, trainer: Any) -> bool:
        """Tell whether to run the batch. A fit that stopped in validation goes back there first."""
        self._boundary += _A_BATCH
        self._validation_batches = 0
        finish_resuming, self._finish_resuming = self._finish_resuming, None
        if finish_resuming is not None and not finish_resuming():
            return False
        self._at_boundary(trainer, self._boundary, STEP)
        return True

    def _at_boundary(self, trainer: Any, boundary: int, stage: str) -> None:
        # Between optimizer steps, a checkpoint would lose the gradients gathered so far.
        if self._fit is None or trainer.sanity_checking or loops.is_accumulating(trainer):
            return
        if self._fit.guard.stops_at(boundary):
            self._fit.guard.close()
            self._fit.stop(stage)

    def _resume(self, trainer: Any, fetcher: Any, fit: Fit, record: dict[str, Any]) -> None:
        loop = record["loop"]
        trainer.should_stop = loop["should_stop"]
        trainer.callback_metrics.update({name: torch.tensor(value) for name, value in loop["metrics"].items()})
        if record["stage"] != FINISHED:
            in_validation = record["stage"] == VALIDATION
            self._finish_resuming = loaders.resume_mid_epoch(
                trainer, fetcher, fit.data_state(), loop, in_validation=in_validation
            )


def _hooks_of(trainer: Any) -> PreemptionHooks | None:
    """Lightning appends to the script's own list, which may hold an earlier Trainer's callback."""
    return next((each for each in reversed(trainer.callbacks) if isinstance(each, PreemptionHooks)), None)


def _wrap_loops(package: str) -> bool:
    if patching.is_wrapped(package, "training"):
        return True
    try:
        loops.wrap_training(
            package,
            start_children=_start_children,
            restore=_restore,
            register_handlers=_register_handlers,
            select_fetcher=_select_fetcher,
            run_batch=_run_batch,
        )
    except patching.UnknownLightning as error:
        patches.warn_of_unknown_lightning(error)
        return False
    return True


def _start_children(original: Callable[[Any], None], launcher: Any) -> None:
    """They take seconds to reach a Trainer, and the signal would kill them meanwhile."""
    with blocked(session().signals.armed):
        original(launcher)


def _restore(
    original: Callable[..., None], connector: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any
) -> None:
    hooks = _hooks_of(connector.trainer)
    if hooks is not None and (fit := hooks._begin(connector.trainer)) is not None:
        chosen = fit.choose_checkpoint(checkpoint_path)
        if fit.resumed is not None:
            checkpoints.restore_own_checkpoint(original, connector, chosen)
            return
    original(connector, checkpoint_path, *args, **kwargs)


def _register_handlers(original: Callable[[Any], None], connector: Any) -> None:
    """Lightning's SIGTERM handler starts a collective of its own, and lets the script exit with status 0."""
    users_handler = signal.getsignal(signal.SIGTERM)
    original(connector)
    if (hooks := _hooks_of(connector.trainer)) is not None and hooks._fit is not None:
        session().signals.note(signal.SIGTERM, users_handler)
        # `on_fit_start` may have replaced ours.
        session().signals.arm(hooks._requeue_signal)


def _select_fetcher(original: Callable[..., Any], trainer: Any, stage: Any) -> Any:
    # Workers start next, perhaps from a class that was imported only now.
    workers.protect(lambda: session().signals)
    fetcher = original(trainer, stage)
    hooks = _hooks_of(trainer)
    if stage == "train" and hooks is not None and (fit := hooks._fit) is not None and fit.resumed is not None:
        hooks._resume(trainer, fetcher, fit, fit.resumed)
        fit.resumed = None
    return fetcher


def _run_batch(original: Callable[..., None], loop: Any, *args: Any, **kwargs: Any) -> None:
    if (hooks := _hooks_of(loop.trainer)) is None or hooks._before_batch(loop.trainer):
        original(loop, *args, **kwargs)
