"""Tell the watchdog and the run's history what a Trainer does."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from lightning_envs.api import watching
from lightning_envs.api.sharing import run_id
from lightning_envs.integration.compat import launching, patching
from lightning_envs.rendezvous.rendezvous import Rendezvous
from lightning_envs.session import session

_BATCH_ENDS = frozenset(f"on_{stage}_batch_end" for stage in ("train", "validation", "test", "predict"))


@contextlib.contextmanager
def running(trainer: Any, arrangement: Any) -> Iterator[None]:
    """Surround a stage. A Trainer that runs within another, or within a watched loop, only adds to its progress."""
    is_managed = session().is_managed(arrangement.environment._task())
    if not is_managed or arrangement.request.in_helper or threading.current_thread() is not threading.main_thread():
        yield
        return
    if not _wrap_hooks(trainer) or session().pulse is not None:
        yield
        return
    session().watched, is_fit = trainer, trainer.state.fn == "fit"
    is_the_job = not arrangement.plan.alone and arrangement.environment._task().world_size == 1
    try:
        if not hasattr(trainer.strategy, "cluster_environment"):
            watching.begin(None, run_id() if is_fit and is_the_job else None, lambda: True, is_the_job=is_the_job)
        yield
    except BaseException as error:
        cause = error.__context__ if isinstance(error, SystemExit) and error.__context__ else error
        if "SIGTERMException" in (type(error).__name__, type(cause).__name__) or isinstance(cause, KeyboardInterrupt):
            watching.note_end("terminated")
        else:
            watching.note_end("finished" if isinstance(error, SystemExit) and not error.code else "error")
        raise
    else:
        if is_fit:
            _begin_training(trainer)
        watching.note_end("finished")
    finally:
        session().watched = None
        watching.end()


def ranks_have_met(strategy: Any, rendezvous: Rendezvous) -> None:
    if (trainer := session().watched) is not None and trainer.strategy is strategy and session().pulse is None:
        name = rendezvous.run_id if trainer.state.fn == "fit" else None
        watching.begin(rendezvous if rendezvous.launch.world_size > 1 else None, name, lambda: True)


def _wrap_hooks(trainer: Any) -> bool:
    package = type(trainer._accelerator_connector).__module__.partition(".trainer.")[0]
    try:
        if not patching.is_wrapped(package, "watching"):
            launching.wrap_progress(package, call_hook=patching.Replacement(_counting), save=_save)
    except patching.UnknownLightning as error:
        session().warn_once(
            f"lightning_envs does not know this release of Lightning ({error}), so there is no watchdog."
        )
        return False
    return True


def _counting(original: Callable[..., Any]) -> Callable[..., Any]:
    def call_hook(trainer: Any, hook_name: str, *args: Any, **kwargs: Any) -> Any:
        if (pulse := session().pulse) is not None:
            pulse.ticks += 1
            if hook_name in _BATCH_ENDS:
                pulse.has_had_a_batch = pulse.has_had_a_batch or not trainer.sanity_checking
                pulse.steps += hook_name == "on_train_batch_end"
            elif hook_name == "on_train_start" and trainer is session().watched:
                _begin_training(trainer)
        return original(trainer, hook_name, *args, **kwargs)

    return call_hook


def _begin_training(trainer: Any) -> None:
    if (attempt := session().attempt) is not None:
        attempt.begin_training(lambda: int(trainer.global_step))


def _save(original: Callable[..., None], trainer: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    with watching.saving():
        original(trainer, filepath, *args, **kwargs)
    # A guarded fit notes the saves that it can resume from.
    is_whole = not kwargs.get("weights_only", args[0] if args else False)
    if is_whole and trainer is session().watched and session().fit is None:
        watching.note_save(trainer.global_step, str(filepath))
