"""The part of a recording that runs in a DataLoader's workers: it sends their random states along with the batches."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import get_worker_info

from lightning_envs.resilience import torch_internals
from lightning_envs.resilience.randomness import Generators, States


@dataclass
class WorkerSide:
    """Its methods stand in for the loader's `worker_init_fn` and `collate_fn`. Each worker has its own copy."""

    own_init: Callable[[int], None] | None
    own_collate: Callable[[Any], Any]
    is_stream: bool
    # By worker: the states to go on from.
    states: dict[int, bytes]
    _generators: Generators | None = None
    _opening: bytes | None = None
    _sent: States | None = None

    def start(self, worker: int) -> None:
        if self.own_init is not None:
            self.own_init(worker)
        if worker in self.states:
            self._find_generators().write(pickle.loads(self.states[worker]))
        if self.is_stream:
            torch_internals.before_each_pass(self._note_opening)

    def collate(self, samples: Any) -> Any:
        """The states take 10 kB, so a batch that has left them as they were goes without."""
        batch = self.own_collate(samples)
        # Found only now, since a dataset may make its generator at its first sample.
        self._generators = self._generators or self._find_generators()
        states = self._generators.read()
        if states == self._sent and self._opening is None:
            return batch
        opening, self._opening, self._sent = self._opening, None, states
        return torch_internals.Tagged(batch, _worker().id, pickle.dumps(states), opening)

    def _note_opening(self) -> None:
        self._opening = pickle.dumps((self._generators or self._find_generators()).read())

    def _find_generators(self) -> Generators:
        return Generators.within(dataset=_worker().dataset, collate=self.own_collate).few()


def _worker() -> Any:
    return get_worker_info()
