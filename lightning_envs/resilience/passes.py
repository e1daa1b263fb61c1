"""What was drawn in one pass over a loader, and from which random states: enough to draw the same again."""

import contextlib
import zlib
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice, takewhile
from typing import Any

from lightning_envs.resilience import plain
from lightning_envs.resilience.randomness import Generators, States

_MOST_JOURNAL_BYTES = 2**27
_DRAWS_AT_ONCE = 100


class Pass:
    """A draw is one index from a sampler, or one batch from a stream. Workers make draws run ahead of what is taken.

    The journal holds the random states that a draw used, where something else had changed them since the draw before.
    """

    def __init__(self, opening: States, generators: Generators, *, watched_draws: float, most_samples: int = 0) -> None:
        """`generators` are those that a draw may use."""
        self.generators = generators
        self.opening = opening
        # The workers were there before this pass.
        self.reuses_workers = False
        self.drawn = self.taken = 0
        # The draws that came before the epoch's hooks. None if the pass began after those.
        self.drawn_early: int | None = None
        self.has_ended = False
        # It had ended when it was recorded, and its loader would begin another.
        self.is_spent = False
        self.journal: dict[int, States] = {}
        self.journal_is_whole = True
        self.index_checksum = 0
        self.batch_checksums: list[int] = []
        self._watched_draws = watched_draws
        self._left_by_draws: States = {}
        self._journal_bytes = 0
        self._redraws = 0
        self._samples, self._most_samples = array("q"), most_samples
        self._samples_ahead: deque[int] = deque()

    def draw(self, draw: Callable[[], Any]) -> Any:
        if self.is_spent:
            raise StopIteration
        is_redraw = self.drawn < self._redraws
        if is_redraw:
            self.generators.write(self.journal.get(self.drawn, {}))
        is_watched = not is_redraw and self.drawn < self._watched_draws and self.journal_is_whole
        before = self.generators.read() if is_watched else None
        try:
            item = draw()
        except StopIteration:
            self.has_ended = True
            raise
        if before is not None:
            self._note_states(before)
        self.drawn += 1
        return item

    def pass_over(self, batches: Iterator[list[Any]], end: int) -> bool:
        """Redraw many lists of indices that were taken, as far as the journal is silent. Tell whether any were."""
        numbers = range(self.drawn, min(end, self._redraws, self.drawn + _DRAWS_AT_ONCE))
        drawn = list(islice(batches, sum(1 for _ in takewhile(lambda number: number not in self.journal, numbers))))
        samples = as_samples(list(chain.from_iterable(drawn)))
        if samples is not None and len(self._samples) + len(samples) <= self._most_samples:
            self.index_checksum = zlib.crc32(samples, self.index_checksum)
            self._samples.extend(samples)
        else:
            for index in drawn:
                self.note_index(index)
                self._samples_ahead.pop()
        self.drawn, self.taken = self.drawn + len(drawn), self.taken + len(drawn)
        return bool(drawn)

    def note_index(self, index: Any) -> None:
        samples = as_samples(index)
        self.index_checksum = (
            plain.checksum(index, self.index_checksum) if samples is None else zlib.crc32(samples, self.index_checksum)
        )
        is_kept = samples is not None and len(self._samples) < self._most_samples
        self._samples.extend(samples or () if is_kept else ())
        self._samples_ahead.append(len(samples or ()) if is_kept else 0)

    def note_taken(self, batch: Any, *, check: bool) -> None:
        self.taken += 1
        if self._samples_ahead:
            self._samples_ahead.popleft()
        # Batches 1, 2, 4, 8 and so on: a stream has no indices, and reading every batch would cost too much.
        if check and self.taken.bit_count() == 1:
            with contextlib.suppress(Exception):
                self.batch_checksums.append(plain.checksum(batch))

    def mark_early(self) -> None:
        self.drawn_early = self.drawn
        self._left_by_draws = {}

    def state(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in ("opening", "reuses_workers", "drawn", "taken", "drawn_early")},
            **{name: getattr(self, name) for name in ("journal_is_whole", "index_checksum")},
            "has_ended": self.has_ended or self.is_spent,
            "journal": dict(self.journal),
            "batch_checksums": list(self.batch_checksums),
            "samples": self._samples[: len(self._samples) - sum(self._samples_ahead)].tobytes(),
        }

    def repeat(self, state: dict[str, Any]) -> None:
        """Have the first draws see the random states that they saw when `state` was recorded."""
        self.opening, self.reuses_workers = state["opening"], state["reuses_workers"]
        self.journal, self.journal_is_whole = dict(state["journal"]), state["journal_is_whole"]
        self.drawn_early, self._redraws = state["drawn_early"], state["drawn"]
        self._journal_bytes = sum(map(_size, self.journal.values()))

    def _note_states(self, before: States) -> None:
        used = {path: state for path, state in self.generators.read().items() if state != before.get(path, state)}
        if entry := {path: before[path] for path in used if before[path] != self._left_by_draws.get(path)}:
            self.journal[self.drawn] = entry
            self._journal_bytes += _size(entry)
            self.journal_is_whole = self._journal_bytes < _MOST_JOURNAL_BYTES
        self._left_by_draws.update(used)


def as_samples(index: Any) -> "array[int] | None":
    """The numbers of the samples that a sampler's index stands for. None if they are not whole numbers."""
    index = index.tolist() if hasattr(index, "tolist") else index
    try:
        return array("q", index if isinstance(index, list | range) else [index])
    except (TypeError, OverflowError):
        return None


def _size(states: States) -> int:
    return sum(len(state) for _, state in states.values())
