"""A validation's opening hooks may put other weights in the model, such as averaged ones, until it closes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_envs.integration.compat import callbacks, loggers
from lightning_envs.integration.resume.script import Script
from lightning_envs.resilience import model_state, plain
from lightning_envs.resilience.guard import Guard

# In the order in which Lightning calls the closing hooks.
_CLOSING = {
    "on_validation_epoch_start": "on_validation_epoch_end",
    "on_validation_start": "on_validation_end",
    "on_validation_model_eval": "on_validation_model_train",
}
# One call of a hook: the name of the callback or the module, and the hook's.
Call = tuple[str, str]


class Swaps:
    def __init__(self, trainer: Any, script: Script) -> None:
        self._trainer = trainer
        self.openers = {name: owner for name, owner in script.owners.items() if callbacks.overrides(owner, *_CLOSING)}
        # They are compared only at a stop, since that waits for the GPU.
        self._before_and_after: dict[Call, tuple[list[torch.Tensor], list[torch.Tensor]]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surround the opening hooks."""
        with contextlib.ExitStack() as stack:
            for hook in _CLOSING if self.openers else ():
                watch = functools.partial(self._watching_one, hook)
                stack.enter_context(callbacks.around_each(self._trainer, hook, watch))
            yield

    @contextlib.contextmanager
    def _watching_one(self, hook: str, owner: Any) -> Iterator[None]:
        name = next((name for name, each in self.openers.items() if each is owner), None)
        if name is None or not callbacks.overrides(owner, hook):
            yield
            return
        module = self._trainer.lightning_module
        # A module that sets its own small buffers is clearing its counters. A callback may hold the old values.
        ignored = model_state.small_buffers(module) if owner is module else {}
        before = model_state.samples(module, lambda each: each not in ignored)
        yield
        self._before_and_after[name, hook] = before, model_state.samples(module, lambda each: each not in ignored)

    def undo(self, guard: Guard, has_its_weights: Callable[[], bool]) -> None:
        """A closing hook sees half a validation, so call no more of them than it takes. All ranks call the same."""
        own = [call for call, both in self._before_and_after.items() if len({*map(plain.checksum, both)}) > 1]
        found = guard.by_rank_zero("the hooks that swapped", own, lambda lists: [c for each in lists for c in each])
        swappers, mirrors = {name for name, _ in found}, {(name, _CLOSING[hook]) for name, hook in found}

        def unlikeliness(call: Call) -> tuple[bool, ...]:
            name, hook = call
            opening = next(opening for opening, closing in _CLOSING.items() if closing == hook)
            return call not in mirrors, name not in swappers, not callbacks.overrides(self.openers[name], opening)

        calls = [(name, hook) for hook in _CLOSING.values() for name in self.openers]
        calls = [(name, hook) for name, hook in calls if callbacks.overrides(self.openers[name], hook)]
        for name, hook in sorted(calls, key=unlikeliness):
            if (name, hook) not in mirrors and guard.by_rank_zero("the swapped weights", has_its_weights(), all):
                return
            # It may fail on the results of half a validation, and the next may be the one that matters.
            with contextlib.suppress(Exception), loggers.muted(self._trainer.loggers), torch.no_grad():
                callbacks.call(self._trainer, self.openers[name], hook)
