"""Leave a validation early, as if it had not begun. It is run again after the restart."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from lightning_envs.integration.resume.script import Script
from lightning_envs.integration.resume.swaps import Swaps, openers
from lightning_envs.resilience import attributes, model_state, torch_internals
from lightning_envs.resilience.guard import Guard
from lightning_envs.resilience.schedules import Schedules
from lightning_envs.resilience.small_buffers import SmallBuffers


class Rewind:
    """Made just before a validation."""

    def __init__(self, trainer: Any, script: Script) -> None:
        self._roots = script.owners
        slots = [slot for slot in script.slots if slot.is_writable and slot.path[0] in script.owners]
        self._numbers = {slot.path: slot.value for slot in slots if isinstance(slot.value, int | float)}
        self._lengths = [(slot.value, len(slot.value)) for slot in slots if type(slot.value) is list]
        schedulers = [slot.value for slot in script.slots if issubclass(type(slot.value), LRScheduler)]
        schedulers += [config.scheduler for config in trainer.lr_scheduler_configs]
        self._schedules = Schedules(trainer.optimizers, schedulers)
        # Batches may change buffers too, as they do a quantizer's.
        self._small = SmallBuffers(trainer.lightning_module)
        hooked = openers(script.owners)
        self.swaps = Swaps(trainer, hooked, _sampler(trainer, self._small.names, has_hooks=bool(hooked)))

    def undo(self, guard: Guard) -> list[str]:
        """Return what could not be undone. All ranks call this."""
        self.swaps.undo(guard)
        self._small.put_back()
        self._schedules.put_back()
        for path, value in self._numbers.items():
            attributes.put(self._roots, path, value)
        for items, length in self._lengths:
            del items[length:]
        return [] if self.swaps.are_undone() else ["the validation that was cut short had changed the weights"]


def _sampler(trainer: Any, small: set[str], *, has_hooks: bool) -> Callable[[], list[torch.Tensor]]:
    """Make a function that samples what the validation may change, and only a closing hook could change back."""
    module = trainer.lightning_module
    large = {name for name, _ in module.named_buffers()} - small
    # At the first batch DDP replaces a rank's buffers with rank 0's. Only a hook could want them back.
    is_replaced = not trainer.is_global_zero and model_state.will_share_buffers(trainer.strategy.model)

    def sample() -> list[torch.Tensor]:
        if not has_hooks:
            return [] if is_replaced else model_state.samples(module, large.__contains__)
        # Small buffers can be put back, and a new cache is made again.
        ignored = small.union(model_state.small_buffers(module), torch_internals.unsaved_buffers(module) - large)
        return model_state.samples(module, lambda name: name not in ignored)

    return sample
