"""The pre-emption callback. It marks a Trainer as guarded, and holds the state of its running fit."""

import signal
import threading
from typing import Any

from lightning_envs.api import guarding, watching
from lightning_envs.api.sharing import run_id
from lightning_envs.core.log import log
from lightning_envs.integration import patches, shape
from lightning_envs.integration.boundaries import Boundaries
from lightning_envs.integration.compat import loops
from lightning_envs.integration.fit import Fit
from lightning_envs.integration.script_files import ScriptFiles
from lightning_envs.resilience import leaving
from lightning_envs.resilience.signals import give_back_sigterm
from lightning_envs.session import session

_NOT_RESUMED = "validate, test and predict are not saved or resumed."


def is_inside_a_fit(trainer: Any = None) -> bool:
    """Tell whether another Trainer's guarded fit is running. Only that one can save all that the script needs."""
    outer = session().fit
    return outer is not None and outer.trainer is not trainer and outer.trainer in session().running


def _mention_warning(trainer: Any) -> None:
    warnings = session().signals.received & session().signals.armed
    if warnings and trainer.is_global_zero and not is_inside_a_fit(trainer) and session().first_time("not resumed"):
        log.warning(
            "Got %s during `%s`, which goes on: %s",
            *(signal.Signals(min(warnings)).name, trainer.state.fn.value, _NOT_RESUMED),
        )


def _end_other_stage(trainer: Any, exception: BaseException) -> None:
    """Lightning is about to exit with status 0, and the job would count as completed."""
    if (job := session().job()) is None and guarding.restarts() is None:
        return
    if trainer.is_global_zero and not is_inside_a_fit(trainer):
        log.warning("Got SIGTERM during `%s`: %s", trainer.state.fn.value, _NOT_RESUMED)
        if job is not None:
            _sit_out_the_grace(job.name)
    if isinstance(exception, SystemExit) and not exception.code:
        exception.code = 128 + signal.SIGTERM


def _sit_out_the_grace(job_name: str) -> None:
    watching.end()
    session().signals.note_sigterm_here()
    leaving.sit_out_the_grace(guarding.guard_for(job_name, None))
    session().signals.received.discard(signal.SIGTERM)
    give_back_sigterm()


class PreemptionHooks:
    """Saves at the next boundary after a signal, requeues the job, and resumes it."""

    _fit: Fit | None = None
    _boundaries: Boundaries | None = None
    # Outlives the fit: a ModelCheckpoint with `save_on_exception` writes after our hook has ended that.
    _script_files: ScriptFiles | None = None

    def __init__(self, requeue_signal: int | None) -> None:
        self._requeue_signal = requeue_signal

    def __getstate__(self) -> dict[str, Any]:
        return {"_requeue_signal": self._requeue_signal}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if (fit := self._fit_of(trainer)) is not None:
            self._boundaries, fit.first_step = Boundaries(fit), trainer.global_step

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._boundaries is not None and self._fit_of(trainer):
            self._boundaries.at_the_end()

    def on_validation_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if trainer.state.fn != "fit":
            _mention_warning(trainer)

    def on_test_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        _mention_warning(trainer)

    def on_predict_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        _mention_warning(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if (fit := self._fit_of(trainer)) is not None:
            if signal.SIGTERM in session().signals.received:
                raise loops.sigterm_exit(trainer)
            fit.retire_at_exit()
            self._end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if (fit := self._fit_of(trainer)) is not None:
            self._script_files = fit.script_files
            session().failed = fit.saver.directory if fit.saver is not None and trainer.is_global_zero else None
            # A script that catches the exception may go on to another fit, which Lightning would let run.
            session().signals.received.difference_update({*session().signals.held_back, signal.SIGTERM})
            self._end()
        if type(exception).__name__ == "SIGTERMException" and trainer.state.fn != "fit":
            _end_other_stage(trainer, exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A Tuner's fit ends with no other hook.
        if self._fit_of(trainer):
            self._end()

    def _fit_of(self, trainer: Any) -> Fit | None:
        return self._fit if self._fit is not None and self._fit.trainer is trainer else None

    def _script_files_of(self, trainer: Any) -> ScriptFiles | None:
        found = fit.script_files if (fit := self._fit_of(trainer)) is not None else self._script_files
        return found if found is not None and found.trainer is trainer else None

    def _begin(self, trainer: Any) -> Fit | None:
        self._script_files = None
        if is_inside_a_fit(trainer) or trainer.state.fn != "fit":
            return None
        if threading.current_thread() is not threading.main_thread():
            return None
        arrangement = patches.arrangement_of(trainer.strategy)
        if arrangement is None or not arrangement.handles_preemption or not guarding.can_resume():
            session().signals.disarm()
            return None
        # The script may have installed a handler since the Trainer was built.
        session().signals.arm(guarding.warning_signals(self._requeue_signal))
        session().signals.hold_back_submitit()
        # A pre-empted job that dies in its set-up would not be requeued.
        if session().job() is not None:
            session().signals.note_sigterm_here()
        is_parallel = trainer.world_size > 1 and arrangement.request.strategy is not shape.Strategy.SINGLE
        rendezvous = session().held(session().requested_launch()) if is_parallel else None
        name = rendezvous.run_id if rendezvous else run_id()
        self._fit = session().fit = Fit(trainer, guarding.guard_for(name, rendezvous), name)
        return self._fit

    def _end(self) -> None:
        if self._boundaries is not None:
            self._boundaries.close()
        if (fit := self._fit) is not None:
            fit.close()
            if session().loop is None:
                give_back_sigterm()
            self._fit = self._boundaries = session().fit = None
            session().signals.release_submitit()
            if fit.saver is not None:
                fit.saver.close()
