"""A validation's opening hooks may put other weights in the model, such as averaged ones, until it closes."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from itertools import chain, pairwise
from typing import Any

import torch

from lightning_envs.integration.compat import callbacks, loggers
from lightning_envs.resilience import plain
from lightning_envs.resilience.guard import Guard

# In the order in which Lightning calls the closing hooks.
_CLOSING = {
    "on_validation_epoch_start": "on_validation_epoch_end",
    "on_validation_start": "on_validation_end",
    "on_validation_model_eval": "on_validation_model_train",
}
# One call of a hook: the name of the callback or the module, and the hook's.
Call = tuple[str, str]


def openers(owners: dict[str, Any]) -> dict[str, Any]:
    return {name: owner for name, owner in owners.items() if callbacks.overrides(owner, *_CLOSING)}


class Swaps:
    def __init__(self, trainer: Any, openers: dict[str, Any], sample: Callable[[], list[torch.Tensor]]) -> None:
        self._trainer = trainer
        self._openers = openers
        self._sample = sample
        # The first weights, and those after each call. They are compared only at a stop, since that waits for the GPU.
        self._weights = [sample()]
        self._calls: list[Call] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surround the opening hooks."""
        with contextlib.ExitStack() as stack:
            for hook in _CLOSING if self._openers else ():
                watch = functools.partial(self._watching_one, hook)
                stack.enter_context(callbacks.around_each(self._trainer, hook, watch))
            yield

    @contextlib.contextmanager
    def _watching_one(self, hook: str, owner: Any) -> Iterator[None]:
        yield
        for name, each in self._openers.items():
            if each is owner and callbacks.overrides(owner, hook):
                self._calls.append((name, hook))
                self._weights.append(self._sample())

    def are_undone(self) -> bool:
        return plain.checksum(self._sample()) == plain.checksum(self._weights[0])

    def undo(self, guard: Guard) -> None:
        """A closing hook sees half a validation, so call no more of them than it takes. All ranks call this."""
        # A hook may hold a collective, and a rank may have callbacks that the others lack.
        for name, hook in guard.by_rank_zero("the closing hooks", self._candidates(), _likeliest_first):
            if guard.by_rank_zero("the weights after a validation", self.are_undone(), all):
                return
            if name in self._openers:
                # It may fail on the results of half a validation, and the next may be the one that matters.
                with contextlib.suppress(Exception), loggers.muted(self._trainer.loggers), torch.no_grad():
                    callbacks.call(self._trainer, self._openers[name], hook)

    def _candidates(self) -> list[tuple[list[bool], Call]]:
        """The closing hooks, each with the reasons to doubt that it swaps back, the weightiest first."""
        steps = zip(self._calls, pairwise(map(plain.checksum, self._weights)), strict=True)
        swaps = {call for call, (before, after) in steps if before != after}
        swappers = {name for name, _ in swaps}
        return [
            ([(name, opening) not in swaps, name not in swappers, (name, opening) not in self._calls], (name, closing))
            for opening, closing in _CLOSING.items()
            for name, owner in self._openers.items()
            if callbacks.overrides(owner, closing)
        ]


def _likeliest_first(candidates_by_rank: list[Any]) -> list[Call]:
    candidates = sorted(chain(*candidates_by_rank), key=lambda candidate: candidate[0])
    return list(dict.fromkeys((name, hook) for _, (name, hook) in candidates))
