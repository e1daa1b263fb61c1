"""Recorders for torch's DataLoader and torchdata's, which also follow the random states of the workers."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import BatchSampler, IterableDataset, Subset

from lightning_envs.resilience import attributes, plain, torch_internals
from lightning_envs.resilience.passes import Pass, as_samples
from lightning_envs.resilience.randomness import Generators
from lightning_envs.resilience.recorder import Recorder, is_stateful
from lightning_envs.resilience.torch_internals import Listener, Tagged, Tapped
from lightning_envs.resilience.worker_states import WorkerSide


def recorder_for(loader: Any) -> Recorder:
    if not torch_internals.is_known(loader):
        return Recorder(loader)
    return StreamRecorder(loader) if isinstance(loader.dataset, IterableDataset) else IndexRecorder(loader)


class _LoaderRecorder(Recorder, Listener):
    """Listens to the loader's own iterator. The script may use that too, if the workers are persistent."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._iterator: Callable[[], Any] = lambda: None
        self._seed: int | None = None
        self._knows_workers = True
        # By worker: its state after its last batch that was taken, after its last that arrived, and before this pass.
        self._taken: dict[int, bytes] = {}
        self._arrived: dict[int, bytes] = {}
        self._openings: dict[int, bytes] = {}

    def restarting(self, restart: Callable[[], None]) -> None:
        self._begin().reuses_workers = True
        restart()
        # The batches that were left over have moved the workers' states too.
        self._taken, self._openings = dict(self._arrived), {}

    def next_batch(self, fetch: Callable[[], Any]) -> Any:
        if isinstance(batch := fetch(), Tagged):
            self._taken[batch.worker] = batch.after
            return batch.batch
        return batch

    def arrived(self, tagged: Tagged) -> None:
        self._arrived[tagged.worker] = tagged.after
        if tagged.opening is not None:
            self._openings[tagged.worker] = tagged.opening

    def state(self) -> dict[str, Any] | None:
        if (state := super().state()) is not None:
            state["seed"] = self._seed
            if self._knows_workers:
                state["states"] = dict(self._taken if state["own"] is not None else self._states_to_go_on_from())
        return state

    def reopen(self, state: dict[str, Any]) -> Iterator[Any]:
        torch_internals.drop_iterator(self.loader)
        if state["workers"] != self.workers:
            # torchdata refuses its state then.
            state = {**state, "states": {}, "own": None}
        if self.workers and not getattr(self.loader, "in_order", True):
            self.flaws.append("a loader has in_order=False")
        return super().reopen(state)

    def _states_to_go_on_from(self) -> dict[int, bytes]:
        return self._taken

    def _open(self) -> Iterator[Any]:
        loader, lasting = self.loader, torch_internals.lasting_iterator(self.loader)
        own_init, collate = loader.worker_init_fn, loader.collate_fn
        if lasting is None:
            self._knows_workers, self._openings = True, {}
            self._taken, self._arrived = dict(self._saved.get("states", {})), dict(self._saved.get("states", {}))
        elif self.workers and lasting is not self._iterator():
            self._take_over(lasting)
        self._begin()
        if self.workers:
            side = WorkerSide(own_init, collate, isinstance(loader.dataset, IterableDataset), dict(self._taken))
            loader.worker_init_fn, collate = side.start, side.collate
        try:
            iterator: Any = torch_internals.open_tapped(loader, self, collate, self._saved.get("seed"))
        finally:
            loader.worker_init_fn = own_init
        self._iterator, self._seed = weakref.ref(iterator), iterator.seed()
        return iterator  # type: ignore[no-any-return]

    def _take_over(self, lasting: Any) -> None:
        """Workers that were started before: by the script, or for an earlier recorder of this loader."""
        earlier = lasting.listener if isinstance(lasting, Tapped) else None
        self._knows_workers = isinstance(earlier, _LoaderRecorder) and earlier._knows_workers
        if isinstance(earlier, _LoaderRecorder):
            self._arrived = earlier._arrived

    def _own_state(self) -> Any:
        """torchdata's state is of use only if it holds something of the script's."""
        state = super()._own_state()
        if state is None or not type(self.loader).state_dict.__module__.startswith("torchdata."):
            return state
        return state if any(map(is_stateful, _samplers(self.loader))) or _has_dataset_state(state) else None


class StreamRecorder(_LoaderRecorder):
    """For an IterableDataset, which is replayed with its workers' states from the opening of the pass."""

    def next_batch(self, fetch: Callable[[], Any]) -> Any:
        batch = super().next_batch(lambda: self._pass().draw(fetch))
        self._pass().note_taken(batch, check=True)
        return batch

    @property
    def _draws_here(self) -> bool:
        return not self.workers

    def _states_to_go_on_from(self) -> dict[int, bytes]:
        iterator = self._iterator()
        while iterator is not None and len(self._openings) < self.workers and iterator.read_ahead():
            continue
        return self._openings


class IndexRecorder(_LoaderRecorder):
    """For a map-style dataset. Only the indices are drawn again, and no sample is loaded that is not trained on."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        # torch's samplers use the process's generators in their first draw only, and keep no state between passes.
        self._is_torchs = all(
            type(sampler).__module__.startswith("torch.") and getattr(sampler, "generator", None) is None
            for sampler in _samplers(loader)
        )
        self._drawn_ahead: deque[Any] = deque()
        # The rest of an epoch that began on another number of ranks, which replaces the sampler's indices.
        self._dealt: list[Any] | None = None

    @property
    def is_checked(self) -> bool:
        return self._is_torchs or super().is_checked

    def next_index(self, draw: Callable[[], Any]) -> Any:
        if self._saved and self._saved["own"] is None:
            # The workers get nothing until the place is found.
            raise StopIteration
        return self._drawn_ahead.popleft() if self._drawn_ahead else self._draw(draw)

    def next_batch(self, fetch: Callable[[], Any]) -> Any:
        batch = super().next_batch(fetch)
        self._pass().note_taken(batch, check=False)
        return batch

    def state(self) -> dict[str, Any] | None:
        state = super().state()
        return state and {**state, "dealt": self._dealt, "dataset": _checksum_of(self.loader.dataset)}

    def reopen(self, state: dict[str, Any]) -> Iterator[Any]:
        if state["dataset"] != _checksum_of(self.loader.dataset):
            self.flaws.append("a dataset has another size or split than before (seed the script before it splits)")
        iterator = super().reopen(state)
        self._dealt = state["dealt"]
        return iterator

    def drawing_generators(self) -> Generators:
        samplers = dict(zip(("sampler", "inner"), _samplers(self.loader), strict=False))
        if all(type(each).__module__.startswith("torch.") for each in samplers.values()):
            # These hold the dataset, but use only their own.
            return Generators(samplers, attributes.walk(samplers, shallow=samplers))
        return Generators.within(**samplers).few()

    def open_with(self, indices: list[Any]) -> Iterator[Any]:
        """Begin a pass over these indices in place of the sampler's."""
        self._begin()
        iterator = self.reopen({**(self.state() or {}), "dealt": indices, "own": None})
        self.release()
        return iterator

    def seek(self, draws: float = math.inf) -> None:
        if self._saved["reuses_workers"] and self._saved["own"] is None and not self._pass().drawn:
            self.generators().write(self._saved["opening"])
            self._reopened.reopen_sampler()
        super().seek(draws)

    def release(self) -> None:
        iterator, is_own = self._reopened, self._saved["own"] is not None
        super().release()
        if not is_own:
            iterator.go_on_from(self._pass().taken)

    def _redraw(self, end: int) -> None:
        # Another sampler may yield one list again and again, with new content.
        is_plain = self._dealt is None and type(torch_internals.index_sampler(self.loader)) is BatchSampler
        if is_plain and self._pass().pass_over(iter(self._reopened.draw, None), min(end, self._saved["taken"])):
            return
        index = self._draw(self._reopened.draw)
        if self._pass().drawn > self._saved["taken"]:
            self._drawn_ahead.append(index)
        else:
            self._pass().note_taken(None, check=False)

    def _check(self, current: Pass, saved: dict[str, Any]) -> None:
        if not saved["journal_is_whole"]:
            super()._check(current, saved)
        elif (current.drawn, current.index_checksum) != (saved["drawn"], saved["index_checksum"]):
            names = " of ".join(type(sampler).__name__ for sampler in _samplers(self.loader))
            self.flaws.append(
                f"the sampler ({names}) gave another order: it has state of its own, "
                "or was built from something that has changed since"
            )

    def _draw(self, draw: Callable[[], Any]) -> Any:
        current = self._pass()
        index = current.draw(
            draw if self._dealt is None else iter(self._dealt[current.drawn : current.drawn + 1]).__next__
        )
        current.note_index(index)
        return index

    def _begin(self) -> Pass:
        self._drawn_ahead, self._dealt = deque(), None
        self.current = Pass(
            self.generators().read(),
            self.drawing_generators(),
            watched_draws=1 if self._is_torchs else math.inf,
            most_samples=2 * _length(self.loader.dataset),
        )
        return self.current


def _samplers(loader: Any) -> list[Any]:
    """The loader's sampler, and the one inside it."""
    outer = torch_internals.index_sampler(loader)
    return [outer, *([outer.sampler] if hasattr(outer, "sampler") else [])]


def _has_dataset_state(state: object) -> bool:
    return isinstance(state, Mapping) and any(
        value is not None if key in ("dataset_state", "dataset_iter_state") else _has_dataset_state(value)
        for key, value in state.items()
    )


def _checksum_of(dataset: Any) -> int:
    if isinstance(dataset, Subset) and (samples := as_samples(dataset.indices)) is not None:
        return plain.checksum(samples.tobytes(), _checksum_of(dataset.dataset))
    return _length(dataset)


def _length(dataset: Any) -> int:
    try:
        return len(dataset)
    except (TypeError, NotImplementedError):
        return 0
