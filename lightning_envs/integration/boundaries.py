"""The places at which a running fit may stop: before a training batch, and within a validation."""

from collections.abc import Callable
from typing import Any

from lightning_envs.integration.compat import loops
from lightning_envs.integration.fit import Fit
from lightning_envs.resilience.checkpoints import STEP, VALIDATION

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
        fit.guard.watch(str(fit.choice.number))

    def before_batch(self, *, may_stop: bool) -> None:
        self._batch += _A_BATCH
        # Between optimizer steps, the gradients gathered so far would have to be saved too.
        is_whole = may_stop and not loops.is_accumulating(self._trainer) and self._would_notice_another_order()
        if is_whole and self._fit.guard.stops_at(self._batch):
            self._fit.stop(STEP)

    def run_validation(self, run: Callable[[], Any]) -> Any:
        recording = self._fit.recording
        if loops.is_accumulating(self._trainer) and not recording.keeps_gradients:
            return run()
        self._loader, self._validation_batches, self.is_validating = self._batch, 0, True
        recording.enter_validation()
        try:
            return run()
        except _Stop:
            recording.rewind_validation()
            self._trainer.training = True
            self._fit.stop(VALIDATION)
        finally:
            self.is_validating = False
            recording.leave_validation()

    def before_validation_batch(self) -> None:
        """Never a loader's first, so that a hook which must be called has some results to work on."""
        if not self._validation_batches:
            self._fit.guard.enter_stretch(self._loader + _A_LOADER)
        elif self._fit.guard.stops_at(self._loader + self._validation_batches, in_stretch=True):
            raise _Stop
        self._validation_batches += 1

    def after_validation_loader(self) -> None:
        """Ranks may have different numbers of batches, and must not go on to reduce their metrics."""
        self._loader += _A_LOADER
        has_batches, self._validation_batches = bool(self._validation_batches), 0
        if has_batches and self._fit.guard.stops_at_end_of_stretch(self._loader):
            raise _Stop

    def at_the_end(self) -> None:
        self.stopped_at_the_end = self._fit.guard.stops_at(self._batch + _A_BATCH)
        self._fit.guard.close()

    def _would_notice_another_order(self) -> bool:
        """Before a sampler's first index there is nothing to compare with, so such a stop waits for one more step."""
        trainer, data = self._trainer, self._fit.recording.data
        if data is None or self._batch == _A_BATCH or loops.batches_done(trainer):
            return True
        return data.is_checked or bool(trainer.num_training_batches <= trainer.accumulate_grad_batches)
