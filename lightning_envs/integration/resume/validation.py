"""Leave a validation early, as if it had not begun. It is run again after the restart."""

import contextlib
from typing import Any

import torch

from lightning_envs.integration.compat import callbacks, loggers
from lightning_envs.integration.resume.script import Script
from lightning_envs.resilience import attributes, model_state, plain
from lightning_envs.resilience.guard import Guard
from lightning_envs.resilience.small_buffers import SmallBuffers

_CLOSING = {
    "on_validation_epoch_start": "on_validation_epoch_end",
    "on_validation_start": "on_validation_end",
    "on_validation_model_eval": "on_validation_model_train",
}


class Rewind:
    """Made just before a validation."""

    def __init__(self, trainer: Any, script: Script) -> None:
        self._trainer = trainer
        self._roots = script.owners
        slots = [slot for slot in script.slots if slot.is_writable and slot.path[0] in script.owners]
        self._numbers = {slot.path: slot.value for slot in slots if isinstance(slot.value, int | float)}
        self._lengths = [(slot.value, len(slot.value)) for slot in slots if type(slot.value) is list]
        self._openers = [owner for owner in script.owners.values() if callbacks.overrides(owner, *_CLOSING)]
        # Batches may change buffers too, as they do a quantizer's.
        self._small = SmallBuffers(trainer.lightning_module)
        self._large = {name for name, _ in trainer.lightning_module.named_buffers()} - self._small.names
        # At the first batch DDP replaces a rank's buffers with rank 0's. Only a hook could want them back.
        self._is_replaced = not trainer.is_global_zero and model_state.will_share_buffers(trainer.strategy.model)
        self._weights = self._samples()

    def undo(self, guard: Guard) -> list[str]:
        """Return what could not be undone. All ranks call this."""
        self._swap_back(guard)
        self._small.put_back()
        for path, value in self._numbers.items():
            attributes.put(self._roots, path, value)
        for items, length in self._lengths:
            del items[length:]
        return [] if self._has_its_weights() else ["the validation that was cut short had changed the weights"]

    def _swap_back(self, guard: Guard) -> None:
        """Hooks may have put other weights in the model, such as averaged ones. Call no more of them than it takes."""
        closing = [
            (owner, close)
            for mirrors in (True, False)
            for opening, close in _CLOSING.items()
            for owner in self._openers
            if callbacks.overrides(owner, close) and callbacks.overrides(owner, opening) == mirrors
        ]
        for owner, hook in closing:
            if guard.by_rank_zero("the weights after a validation", self._has_its_weights(), all):
                return
            # It may fail on the results of half a validation, and the next may be the one that matters.
            with contextlib.suppress(Exception), loggers.muted(self._trainer.loggers), torch.no_grad():
                callbacks.call(self._trainer, owner, hook)

    def _has_its_weights(self) -> bool:
        return plain.checksum(self._samples()) == plain.checksum(self._weights)

    def _samples(self) -> list[torch.Tensor]:
        """Small buffers can be put back, so they are no reason to call a hook on half a validation."""
        module = self._trainer.lightning_module
        if self._openers:
            small = self._small.names.union(model_state.small_buffers(module))
            return model_state.samples(module, lambda name: name not in small)
        return [] if self._is_replaced else model_state.samples(module, self._large.__contains__)
