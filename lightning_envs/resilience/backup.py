"""The live model before a hook that stock Lightning would not have called, so that its effects can be undone."""

from collections.abc import Sequence
from typing import Any

import torch

from lightning_envs.resilience import model_state, plain
from lightning_envs.resilience.attributes import SCALARS

# Each rank holds the copy in its host's memory.
_MOST_BYTES = 2**30


class Backup:
    def __init__(
        self, model: torch.nn.Module, optimizers: list[Any], owners: Sequence[object], *, with_weights: bool
    ) -> None:
        self._model = model
        self._modes = model_state.modes(model)
        self._buffers = {name: each.clone() for name, each in model_state.small_buffers(model).items()}
        self._marks = model_state.marks(model, with_buffers=False) if with_weights else None
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad and plain.is_dense(each)}
        fits = with_weights and sum(each.nbytes for each in trained.values()) <= _MOST_BYTES
        self._weights = {n: (each, each.data, each.data.to("cpu", copy=True)) for n, each in trained.items() if fits}
        # Whatever changes the weights notes that in a flag, as a schedule-free optimizer does.
        holders = *map(vars, (*owners, *optimizers)), *model_state.groups_of(optimizers)
        self._flags = [(each, {k: value for k, value in each.items() if type(value) in SCALARS}) for each in holders]

    def changed(self) -> dict[str, torch.Tensor]:
        """The weights as they were, if they have changed and could be put back."""
        return {name: copy for name, (*_, copy) in self._weights.items()} if self._can_undo(self._changes()) else {}

    def put_back(self) -> bool:
        """Tell whether the weights are as they were."""
        model_state.set_modes(self._model, self._modes)
        model_state.set_buffers(self._model, self._buffers)
        if not self._can_undo(changes := self._changes()):
            return not changes
        for parameter, data, copy in self._weights.values():
            parameter.data = data.copy_(copy)
        for holder, flags in self._flags:
            holder.update(flags)
        return True

    def _changes(self) -> set[str]:
        if self._marks is None:
            return set()
        now = model_state.marks(self._model, with_buffers=False)
        return {name for name, mark in self._marks.items() if now.get(name, mark) != mark}

    def _can_undo(self, changes: set[str]) -> bool:
        return bool(changes) and changes <= self._weights.keys()
