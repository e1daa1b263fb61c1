"""The pre-emption callback. It marks a Trainer as guarded, and holds the state of its running fit."""

import signal
import threading
from typing import Any

from lightning_envs.api.sharing import run_id
from lightning_envs.integration import patches, shape
from lightning_envs.integration.boundaries import Boundaries
from lightning_envs.integration.compat import loops
from lightning_envs.integration.fit import Fit
from lightning_envs.resilience.guard import Guard
from lightning_envs.session import session


def is_inside_a_fit(trainer: Any = None) -> bool:
    """Tell whether another Trainer's guarded fit is running. Only that one can save all that the script needs."""
    outer = session().fit
    return outer is not None and outer.trainer is not trainer and outer.trainer in session().running


class PreemptionHooks:
    """Saves at the next boundary after a signal, requeues the job, and resumes it."""

    _fit: Fit | None = None
    _boundaries: Boundaries | None = None

    def __init__(self, requeue_signal: int) -> None:
        self._requeue_signal = requeue_signal

    def __getstate__(self) -> dict[str, Any]:
        return {"_requeue_signal": self._requeue_signal}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if (fit := self._fit_of(trainer)) is not None:
            self._boundaries, fit.first_step = Boundaries(fit), trainer.global_step

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._boundaries is not None and self._fit_of(trainer):
            self._boundaries.at_the_end()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if (fit := self._fit_of(trainer)) is not None:
            if signal.SIGTERM in session().signals.received:
                raise loops.sigterm_exit(trainer)
            fit.retire_at_exit()
            self._end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._fit_of(trainer):
            # A script that catches the exception may go on to another fit, which Lightning would let run.
            session().signals.received.difference_update({*session().signals.held_back, signal.SIGTERM})
            self._end()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # A Tuner's fit ends with no other hook.
        if self._fit_of(trainer):
            self._end()

    def _fit_of(self, trainer: Any) -> Fit | None:
        return self._fit if self._fit is not None and self._fit.trainer is trainer else None

    def _begin(self, trainer: Any) -> Fit | None:
        if is_inside_a_fit(trainer) or trainer.state.fn != "fit":
            return None
        if threading.current_thread() is not threading.main_thread():
            return None
        arrangement, job = patches.arrangement_of(trainer.strategy), session().job()
        if arrangement is None or not arrangement.handles_preemption or job is None:
            session().signals.disarm()
            return None
        # The script may have installed a handler since the Trainer was built.
        session().signals.arm(self._requeue_signal)
        session().signals.hold_back_submitit()
        is_parallel = trainer.world_size > 1 and arrangement.request.strategy is not shape.Strategy.SINGLE
        rendezvous = session().held(session().requested_launch()) if is_parallel else None
        guard = Guard(session().signals, session().scheduler(), job, rendezvous)
        self._fit = session().fit = Fit(trainer, guard, rendezvous.run_id if rendezvous else run_id())
        return self._fit

    def _end(self) -> None:
        if self._fit is not None:
            self._fit.close()
            self._fit = self._boundaries = session().fit = None
            session().signals.release_submitit()
