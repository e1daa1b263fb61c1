"""Attach the guard to Lightning's fit. Each function here runs around one of Lightning's own."""

import contextlib
import signal
import threading
from collections.abc import Callable
from typing import Any

from lightning_envs.api import guarding
from lightning_envs.core import settings
from lightning_envs.integration import patches
from lightning_envs.integration.boundaries import Boundaries
from lightning_envs.integration.callback import PreemptionHooks, is_inside_a_fit
from lightning_envs.integration.compat import checkpoints, loaders, patching, training
from lightning_envs.integration.fit import Fit
from lightning_envs.resilience.signals import blocked, give_back_sigterm
from lightning_envs.session import session

Original = Callable[..., Any]


def prepare(package: str, hooks: type[PreemptionHooks]) -> list[PreemptionHooks]:
    """Take the requeue signal for the Trainer that is being built, and return its callback; or none, to stay out."""
    if is_inside_a_fit():
        return []
    arrangement = session().latest_arrangement if patches.is_attached(package) else None
    if (
        arrangement is None
        or arrangement.plan.alone
        or arrangement.request.in_helper
        or not getattr(arrangement.environment, "auto_requeue", True)
        or not guarding.can_resume()
        or not _wrap_loops(package)
    ):
        if session().loop is None:
            session().signals.disarm()
        return []
    # A bad value is reported now, not at the first save or stop.
    settings.save_every(), settings.stop_before(), settings.requeues()
    chosen = getattr(arrangement.environment, "requeue_signal", None)
    session().signals.arm(guarding.warning_signals(chosen))
    guarding.protect_workers()
    arrangement.handles_preemption = True
    return [hooks(chosen and int(chosen))]


def _wrap_loops(package: str) -> bool:
    if patching.is_wrapped(package, "training"):
        return True
    try:
        training.wrap_training(
            package,
            start_children=_start_children,
            set_up=_set_up,
            restore=_restore,
            make_optimizers=_make_optimizers,
            restore_training=_restore_training,
            restore_optimizers=_restore_optimizers,
            register_handlers=_register_handlers,
            run_fit=_run_fit,
            build_loaders=_build_loaders,
            select_fetcher=_select_fetcher,
            iterate=loaders.iterate,
            start_epoch=_start_epoch,
            run_batch=_run_batch,
            run_validation=_run_validation,
            run_validation_batch=_run_validation_batch,
            end_validation_loader=_end_validation_loader,
            end_validation=_end_validation,
            is_name_taken=_is_name_taken,
            save_for_script=_save_for_script,
            save=_save,
        )
    except patching.UnknownLightning as error:
        patches.warn_of_unknown_lightning(error)
        return False
    return True


def _hooks_of(trainer: Any) -> PreemptionHooks:
    """Lightning appends to the script's own list, which may hold an earlier Trainer's callback."""
    for callback in reversed(trainer.callbacks):
        if isinstance(callback, PreemptionHooks):
            return callback
    return _NO_HOOKS


_NO_HOOKS = PreemptionHooks(None)


def _fit_of(trainer: Any) -> Fit | None:
    """None also while a Tuner has put the callbacks aside."""
    return _hooks_of(trainer)._fit_of(trainer)


def _start_children(original: Original, launcher: Any) -> None:
    """They take seconds to reach a Trainer, and the signal would kill them meanwhile."""
    with blocked(session().signals.armed):
        original(launcher)


def _set_up(original: Original, trainer: Any) -> None:
    if (hooks := _hooks_of(trainer)) is not _NO_HOOKS and (fit := hooks._begin(trainer)) is not None:
        fit.before_setup()
    original(trainer)


def _restore(original: Original, connector: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
    def load(own: str | None) -> None:
        if own is None:
            original(connector, checkpoint_path, *args, **kwargs)
        else:
            checkpoints.restore_own_checkpoint(original, connector, own)

    if (fit := _fit_of(connector.trainer)) is None:
        load(None)
    else:
        options = checkpoints.loading_options(original, connector, checkpoint_path, *args, **kwargs)
        fit.restore_modules(checkpoint_path, options, load)


def _make_optimizers(original: Original, module: Any) -> Any:
    optimizers, *_ = made = original(module)
    if (fit := session().fit) is not None and fit.trainer.lightning_module is module:
        fit.choice.note_optimizers(optimizers)
    return made


def _restore_training(original: Original, connector: Any) -> None:
    if (fit := _fit_of(connector.trainer)) is not None:
        fit.restore_training()
    original(connector)


def _restore_optimizers(original: Original, connector: Any) -> None:
    if (fit := _fit_of(connector.trainer)) is not None and fit.resumption is not None:
        fit.resumption.restore_optimizers(lambda: original(connector))
    else:
        original(connector)


def _register_handlers(original: Original, connector: Any) -> None:
    """Lightning's SIGTERM handler starts a collective of its own, and lets the script exit with status 0."""
    if _fit_of(connector.trainer) is not None and session().loop is None:
        # Or Lightning would put ours back after the fit.
        give_back_sigterm()
    users_handler = signal.getsignal(signal.SIGTERM)
    original(connector)
    if _fit_of(connector.trainer) is not None:
        session().signals.note(signal.SIGTERM, users_handler)
        # `on_fit_start` may have replaced ours.
        session().signals.arm(guarding.warning_signals(_hooks_of(connector.trainer)._requeue_signal))
    elif is_inside_a_fit(connector.trainer) and threading.current_thread() is threading.main_thread():
        # The outer fit saves first, and then raises Lightning's exception.
        signal.signal(signal.SIGTERM, users_handler)


def _run_fit(original: Original, loop: Any) -> None:
    if (fit := _fit_of(loop.trainer)) is None:
        original(loop)
        return
    fit.setting_up.close()
    if fit.resumption is not None:
        fit.resumption.before_loop()
    original(loop)
    if fit.resumption is not None:
        fit.resumption.after_loop()
    if (boundaries := _hooks_of(loop.trainer)._boundaries) is not None:
        fit.finish(was_signalled=boundaries.stopped_at_the_end)


def _build_loaders(original: Original, loop: Any) -> None:
    fit, stage = _fit_of(loop.trainer), loaders.stage_of(loop.trainer, loop)
    if fit is None or fit.recording.data is None or stage is None:
        original(loop)
        return
    with fit.recording.data.building(stage):
        original(loop)


def _select_fetcher(original: Original, trainer: Any, stage: Any) -> Any:
    # Workers start next, perhaps from a class that was imported only now.
    guarding.protect_workers()
    fetcher = original(trainer, stage)
    if (fit := _fit_of(trainer)) is not None:
        if fit.recording.data is not None:
            fit.recording.data.attach(loaders.TRAINING if stage == "train" else loaders.VALIDATION)
        if stage == "train" and fit.resumption is not None:
            fit.resumption.fetcher_is_made(fetcher)
    return fetcher


def _start_epoch(original: Original, loop: Any) -> None:
    if (fit := _fit_of(loop.trainer)) is None:
        original(loop)
    elif fit.resumption is None or fit.resumption.starts_epoch():
        # Lightning begins with this, which is not the hooks' doing.
        loop.setup_data()
        if fit.recording.data is not None:
            fit.recording.data.before_epochs_hooks()
        with fit.recording.epoch_starts.watching():
            original(loop)


def _run_batch(original: Original, loop: Any, *args: Any, **kwargs: Any) -> None:
    hooks, runs_batch = _hooks_of(loop.trainer), True
    if (fit := hooks._fit_of(loop.trainer)) is not None and hooks._boundaries is not None:
        if fit.resumption is not None:
            runs_batch = fit.resumption.before_batch()
            fit.resumption = None
        hooks._boundaries.before_batch(may_stop=runs_batch)
    if runs_batch:
        original(loop, *args, **kwargs)
    if runs_batch and fit is not None and hooks._boundaries is not None:
        hooks._boundaries.after_batch()


def _is_name_taken(original: Original, callback: Any, filepath: Any, trainer: Any) -> Any:
    is_taken = original(callback, filepath, trainer)
    if not is_taken or (fit := _fit_of(trainer)) is None or fit.script_files is None:
        return is_taken
    return not fit.script_files.is_of_lost_steps(str(filepath), fit.first_step)


def _save_for_script(original: Original, callback: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
    with contextlib.ExitStack() as stack:
        if (script_files := _hooks_of(trainer)._script_files_of(trainer)) is not None:
            stack.enter_context(script_files.noting_writes(has_only_weights=bool(callback.save_weights_only)))
        # Weights alone are nothing to go on from.
        if (fit := _fit_of(trainer)) is not None and fit.follower is not None and not callback.save_weights_only:
            stack.enter_context(fit.follower.watching_the_script())
        original(callback, trainer, *args, **kwargs)


def _save(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> None:
    if (fit := _fit_of(trainer)) is not None and fit.follower is not None:
        fit.follower.note_any_save()
    original(trainer, *args, **kwargs)


def _run_validation(original: Original, loop: Any) -> Any:
    boundaries = _hooks_of(loop.trainer)._boundaries
    if boundaries is None or _fit_of(loop.trainer) is None or loaders.stage_of(loop.trainer, loop) is None:
        return original(loop)
    return boundaries.run_validation(lambda: original(loop))


def _run_validation_batch(original: Original, loop: Any, batch: Any, index: int, loader: int, *args: Any) -> None:
    fit, boundaries = _fit_of(loop.trainer), _validating(loop.trainer)
    if fit is None or boundaries is None:
        original(loop, batch, index, loader, *args)
        return
    boundaries.before_validation_batch(loader)
    with fit.recording.muting_repeats(loader):
        original(loop, batch, index, loader, *args)


def _end_validation_loader(original: Original, loop: Any) -> None:
    if (boundaries := _validating(loop.trainer)) is not None:
        boundaries.after_validation_loader()
    original(loop)


def _end_validation(original: Original, loop: Any) -> Any:
    if (boundaries := _validating(loop.trainer)) is not None:
        boundaries.pass_empty_loaders(until=loaders.count_in_turn(loop))
    return original(loop)


def _validating(trainer: Any) -> Boundaries | None:
    boundaries = _hooks_of(trainer)._boundaries
    return boundaries if _fit_of(trainer) is not None and boundaries is not None and boundaries.is_validating else None
