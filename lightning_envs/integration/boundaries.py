"""The places at which a running fit may stop or save: around a training batch, and within a validation."""

from collections.abc import Callable
from typing import Any

from lightning_envs.integration.compat import loops
from lightning_envs.integration.fit import Fit
from lightning_envs.integration.pace import Pace
from lightning_envs.resilience.checkpoints import STEP, VALIDATION
from lightning_envs.resilience.save_timer import SaveTimer

# Boundaries are numbered by training batch, with room between two for a validation's loaders and their batches.
_A_LOADER = 2**40
_A_BATCH = 2**60


class _Stop(BaseException):
    """Leaves a validation. No handler of the script's is meant to catch it."""


class Boundaries:
    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._trainer = fit.trainer
        self._batch = 0
        self._loader = 0
        self._validation_batches = 0
        self.is_validating = False
        self.stopped_at_the_end = False
        assert fit.saver is not None
        assert fit.follower is not None
        self._saver, self._follower = fit.saver, fit.follower
        fit.guard.watch(name := str(fit.choice.number))
        self._timer = (
            SaveTimer(fit.save_every, fit.guard.rendezvous, name, fit.saver.can_take_spare) if fit.save_every else None
        )
        self._pace = Pace(fit.trainer, fit.guard)

    def before_batch(self, *, may_stop: bool) -> None:
        recording = self._fit.recording
        recording.is_at_first_batch, self._batch = not self._batch, self._batch + _A_BATCH
        self._pace.note_batch()
        self._note_stride()
        if not may_stop:
            return
        # Between optimizer steps, the gradients gathered so far would have to be saved too. And a stop waits for one
        # more step if that lets the resume check the order.
        is_checked = recording.would_notice_another_order
        if is_checked and not loops.is_accumulating(self._trainer):
            if self._fit.guard.stops_at(self._batch):
                self._fit.stop(STEP)
            if self._timer is not None and self._timer.is_due(self._batch):
                self._saver.save_and_go_on(STEP, is_spare=self._timer.is_spare)
                self._timer.restart()
        self._follow(STEP, again=not is_checked)

    def after_batch(self) -> None:
        """A resume from here goes on with what follows a batch, such as a validation."""
        self._follow(VALIDATION)

    def run_validation(self, run: Callable[[], Any]) -> Any:
        recording = self._fit.recording
        self._loader, self._validation_batches, self.is_validating = self._batch, 0, True
        watching = recording.enter_validation()
        # Already now: the other ranks must know of one whose hooks or workers are slow to start.
        self._fit.guard.enter_stretch(self._loader + _A_LOADER)
        try:
            with watching:
                return run()
        except _Stop:
            recording.rewind_validation()
            self._trainer.training = True
            self._fit.stop(VALIDATION)
        finally:
            self.is_validating = False
            recording.leave_validation()
            self._fit.guard.leave_stretch()

    def before_validation_batch(self, loader: int) -> None:
        """Never a loader's first, so that a hook which must be called has some results to work on."""
        self._note_stride()
        if not self._validation_batches:
            self.pass_empty_loaders(until=loader)
            self._fit.guard.enter_stretch(self._loader + _A_LOADER)
        elif self._fit.guard.stops_in_stretch(self._loader + self._validation_batches):
            raise _Stop
        self._validation_batches += 1

    def after_validation_loader(self) -> None:
        """Ranks may have different numbers of batches, and must not go on to reduce their metrics.

        One with none cannot wait: the others' first batch may need its next forward pass, in which DDP sends buffers.
        """
        self._loader += _A_LOADER
        has_batches, self._validation_batches = bool(self._validation_batches), 0
        self._fit.guard.enter_stretch(self._loader)
        if self._fit.guard.stops_at_end_of_stretch(self._loader, waits=has_batches):
            raise _Stop
        self._fit.guard.leave_stretch()

    def pass_empty_loaders(self, *, until: int) -> None:
        """Lightning skips a loader that has no batch on this rank, but it may have some on the others."""
        while self._loader < self._batch + until * _A_LOADER:
            self.after_validation_loader()

    def at_the_end(self) -> None:
        self.stopped_at_the_end = self._fit.guard.stops_at(self._batch + _A_BATCH)
        self.close()

    def close(self) -> None:
        self._fit.guard.close()
        if self._timer is not None:
            self._timer.close()

    def _note_stride(self) -> None:
        if self._timer is not None:
            self._saver.stride.note_boundary()

    def _follow(self, stage: str, *, again: bool = False) -> None:
        if self._follower.base is None:
            return
        if self._fit.recording.would_lose_gradients:
            self._follower.pass_over_base()
        else:
            self._follower.follow(stage, again=again)
