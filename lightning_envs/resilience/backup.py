"""The live model before a hook that stock Lightning would not have called, so that its effects can be undone."""

from collections.abc import Sequence
from typing import Any

import torch

from lightning_envs.resilience import attributes, model_state, plain

# Each rank holds the copy in its host's memory.
_MOST_BYTES = 2**30


class Backup:
    def __init__(
        self, model: torch.nn.Module, optimizers: list[Any], owners: Sequence[object], *, with_weights: bool
    ) -> None:
        self._model = model
        self._optimizers = optimizers
        self._modes = model_state.modes(model)
        self._buffers = {name: each.clone() for name, each in model_state.small_buffers(model).items()}
        self._marks = model_state.marks(model, with_buffers=False) if with_weights else {}
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad and plain.is_dense(each)}
        fits = with_weights and sum(each.nbytes for each in trained.values()) <= _MOST_BYTES
        self._weights = {n: (each, each.data, each.data.to("cpu", copy=True)) for n, each in trained.items() if fits}
        self._roots = {str(n): each for n, each in enumerate((model, *owners, *optimizers)) if fits}
        slots = list(attributes.walk(self._roots))
        # Whatever changes the weights notes that in a flag, as a schedule-free optimizer does.
        self._flags = [slot for slot in slots if slot.is_writable and type(slot.value) in attributes.SCALARS]
        self._others = self._other_tensors(slots) if fits else []

    def changes(self) -> set[str]:
        """The parameters that have other values now."""
        now = model_state.marks(self._model, with_buffers=False) if self._marks else {}
        return {name for name, mark in self._marks.items() if now.get(name, mark) != mark}

    def weights_to_put_back(self) -> dict[str, torch.Tensor]:
        """Empty if they were swapped with other tensors, such as an average, which would then be lost."""
        if not (changes := self.changes()) or not changes <= self._weights.keys():
            return {}
        if plain.checksum(self._others) != plain.checksum(self._other_tensors(list(attributes.walk(self._roots)))):
            return {}
        return {name: copy for name, (*_, copy) in self._weights.items()}

    def put_back(self) -> bool:
        """Tell whether any weights were among what was put back."""
        model_state.set_modes(self._model, self._modes)
        model_state.set_buffers(self._model, self._buffers)
        if not self.weights_to_put_back():
            return False
        for parameter, data, copy in self._weights.values():
            parameter.data = data.copy_(copy)
        for path, value, _ in self._flags:
            attributes.put(self._roots, path, value)
        return True

    def _other_tensors(self, slots: list[attributes.Slot]) -> list[torch.Tensor]:
        """A sample of each that is not a trained weight or a small buffer."""
        own = {id(each) for each, *_ in self._weights.values()}
        own |= set(map(id, model_state.small_buffers(self._model).values()))
        states = [state for each in self._optimizers for state in each.state.values() if isinstance(state, dict)]
        values = *(slot.value for slot in slots), *(each for state in states for each in state.values())
        return [plain.sample(each).clone() for each in values if plain.is_dense(each) and id(each) not in own]
