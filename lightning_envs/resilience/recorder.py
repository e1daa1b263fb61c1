"""A stand-in for a script's loader, which records each pass over it and can take one up again in another process."""

import contextlib
import inspect
import math
import operator
import time
from collections.abc import Iterator
from typing import Any

from lightning_envs.core.log import log
from lightning_envs.resilience.passes import Pass
from lightning_envs.resilience.randomness import Generators

_SECONDS_BETWEEN_PROGRESS_LINES = 10.0


class Recorder:
    """For any iterable. It finds its place again through the loader's own `state_dict`, or else by replay.

    To go on from a state: `reopen`, then `seek` as often as needed, then `release`.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.workers: int = loader.num_workers if isinstance(getattr(loader, "num_workers", None), int) else 0
        self.current: Pass | None = None
        # While a resume is pending, the loader is left untouched.
        self.is_held = False
        # Why the pass that was taken up again is not the one that was recorded.
        self.flaws: list[str] = []
        # The state that is being taken up, and the iterator that does it.
        self._saved: dict[str, Any] = {}
        self._reopened: Any = None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(()) if self.is_held else self._open()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of whatever holds this gets the loader itself."""
        return operator.itemgetter(0), ([self.loader],)

    @property
    def outlasts_a_pass(self) -> bool:
        """Tell whether the next pass depends on how far this one went."""
        return _is_one_pass(self.loader) or bool(getattr(self.loader, "persistent_workers", False))

    @property
    def is_checked(self) -> bool:
        """Tell whether a resume from here would notice that the order has changed."""
        return self.current is None or self.current.drawn > 0 or is_stateful(self.loader)

    def state(self) -> dict[str, Any] | None:
        if self.current is None:
            return None
        return {**self.current.state(), "kind": type(self).__name__, "workers": self.workers, "own": self._own_state()}

    def reopen(self, state: dict[str, Any]) -> Iterator[Any]:
        self._saved, self.is_held = state, False
        if state["workers"] != self.workers:
            self.flaws.append(f"num_workers is {self.workers}, and was {state['workers']}")
        self.generators().write(state["opening"])
        if state["own"] is not None:
            self.loader.load_state_dict(state["own"])
        self._reopened = iterator = self._open()
        self._pass().repeat(state)
        return iterator

    def seek(self, draws: float = math.inf) -> None:
        """Make the recorded draws again, up to the number `draws`."""
        current, saved, said = self._pass(), self._saved, time.monotonic()
        with contextlib.suppress(StopIteration):
            end = int(min(draws, saved["drawn"] + saved["has_ended"]))
            while saved["own"] is None and current.drawn < end:
                self._redraw(end)
                if time.monotonic() - said > _SECONDS_BETWEEN_PROGRESS_LINES:
                    log.info("Replaying the data to where it stopped: batch %d of %d.", current.drawn, saved["drawn"])
                    said = time.monotonic()

    def release(self) -> None:
        current, saved = self._pass(), self._saved
        if saved["own"] is None:
            self._check(current, saved)
        else:
            current.drawn, current.taken, current.is_spent = saved["drawn"], saved["taken"], saved["has_ended"]
        if self.workers and "states" not in saved and (saved["own"] is not None or self.outlasts_a_pass):
            self.flaws.append(f"the random states of the workers of a {type(self.loader).__name__} are not known")
        if not self.generators().are_few and (self.workers or current.journal):
            self.flaws.append("a dataset has more random number generators than can be followed batch by batch")
        self._saved, self._reopened = {}, None

    def _redraw(self, end: int) -> None:
        """Make one draw or several, but not the one with the number `end`."""
        next(self._reopened)

    def _check(self, current: Pass, saved: dict[str, Any]) -> None:
        if not saved["journal_is_whole"]:
            self.flaws.append("a stream or sampler drew random numbers more often than can be recorded")
        elif (current.taken, current.batch_checksums) != (saved["taken"], saved["batch_checksums"]):
            self.flaws.append("a stream gave other batches when it was replayed")

    def _open(self) -> Iterator[Any]:
        if self.current is None or not _is_one_pass(self.loader):
            self._begin()
        return _Recorded(iter(self.loader), self._pass())

    def _begin(self) -> Pass:
        generators = self.generators()
        self.current = Pass(generators.read(), generators.few(), watched_draws=math.inf if self._draws_here else 0)
        return self.current

    @property
    def _draws_here(self) -> bool:
        """Tell whether a replay depends on this process's random states."""
        return not is_stateful(self.loader)

    def _pass(self) -> Pass:
        return self.current or self._begin()

    def generators(self) -> Generators:
        parts = {name: getattr(self.loader, name, None) for name in ("dataset", "sampler", "batch_sampler")}
        return Generators.within(loader=self.loader, **parts)

    def _own_state(self) -> Any:
        return self.loader.state_dict() if is_stateful(self.loader) else None


def is_stateful(thing: object) -> bool:
    return all(callable(getattr(type(thing), name, None)) for name in ("state_dict", "load_state_dict"))


def _is_one_pass(loader: object) -> bool:
    """A generator goes on where the last epoch left it. A class of the script's may start anew in `__iter__`."""
    return isinstance(loader, Iterator) and not inspect.isfunction(type(loader).__iter__)


class _Recorded:
    def __init__(self, iterator: Iterator[Any], current: Pass) -> None:
        self._iterator = iterator
        self._pass = current

    def __iter__(self) -> "_Recorded":
        return self

    def __next__(self) -> Any:
        batch = self._pass.draw(self._iterator.__next__)
        self._pass.note_taken(batch, check=True)
        return batch

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.itemgetter(0), ([self._iterator],)
