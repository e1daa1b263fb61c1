"""Stop all ranks together, after a signal or before the time limit."""

import signal
from collections.abc import Callable
from typing import Any

from lightning_envs.core import settings
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.job import Job
from lightning_envs.rendezvous.exchange import Post
from lightning_envs.rendezvous.rendezvous import Rendezvous
from lightning_envs.resilience.agreement import Agreement
from lightning_envs.resilience.signals import Signals
from lightning_envs.resilience.stretch import Stretch
from lightning_envs.resilience.time_limit import TimeLimit
from lightning_envs.schedulers.base import Scheduler

# The coming of the time limit is noted as if this signal had come.
TIME_IS_UP = int(getattr(signal, "SIGXCPU", 24))
# A stretch that ends by then, such as a short validation, is not cut off.
_SECONDS_TO_END_A_STRETCH = 3.0
# For a wait that stock Lightning would not have at all, and that the script's hooks may make long.
_SECONDS_FOR_THE_SCRIPT = 24 * 3600.0


class Guard:
    """Watches over one stretch of training. `rendezvous` is None for a single process."""

    def __init__(
        self, signals: Signals, scheduler: Scheduler, job: Job, time_limit: TimeLimit, rendezvous: Rendezvous | None
    ) -> None:
        self.signals = signals
        self.scheduler = scheduler
        self.job = job
        self.time_limit = time_limit
        self.rendezvous = rendezvous
        self.is_rank_zero = rendezvous is None or rendezvous.launch.rank == 0
        self.margin = (settings.stop_before() or scheduler._margin(job)) if self.is_rank_zero else None
        self._agreement: Agreement | None = None
        self._stretch: Stretch | None = None
        self._patience: Deadline | None = None

    def watch(self, name: str) -> None:
        if self.rendezvous is not None:
            self._agreement = Agreement(self.rendezvous, name)

    def stops_at(self, boundary: int) -> bool:
        """Call this at every boundary, with numbers that rise and mean the same on all ranks."""
        asks = self._asks()
        return asks if self._agreement is None else self._agreement.stops_at(boundary, asks=asks)

    def enter_stretch(self, end: int) -> None:
        """Ranks may pass different numbers of boundaries before `end`."""
        if self.rendezvous is not None and self._agreement is not None and self._stretch is None:
            self._stretch = Stretch(self.rendezvous, self._agreement, end)

    def stops_in_stretch(self, boundary: int, *, passes: bool = True) -> bool:
        if asks := self._asks():
            self._patience = self._patience or Deadline(_SECONDS_TO_END_A_STRETCH)
            asks = self._patience.passed
        return asks if self._stretch is None else self._stretch.stops_at(boundary, asks=asks, passes=passes)

    def stops_at_end_of_stretch(self, end: int, *, waits: bool) -> bool:
        if self._stretch is None:
            return False
        if waits:
            self._stretch.wait_at_end(lambda: self.stops_in_stretch(end, passes=False))
        return self.stops_in_stretch(end)

    def leave_stretch(self) -> None:
        if self._stretch is not None:
            self._stretch.leave()
            self._stretch = None

    def close(self) -> None:
        if self._agreement is not None:
            self._agreement.close()
            self._agreement = self._stretch = None

    def by_rank_zero(self, topic: str, data: object, decide: Callable[[list[Any]], Any]) -> Any:
        """Once all ranks are here, call `decide` on rank 0 with the data of all, and return its result everywhere."""
        if self.rendezvous is None:
            return decide([data])

        def answer(posts: list[Post]) -> list[Any]:
            return [decide([post.data for post in posts])] * len(posts)

        return self.rendezvous.ask(topic, data, answer, Deadline.start())

    def signals_of_all(self, topic: str) -> set[int]:
        return set(self.by_rank_zero(topic, list(self.signals.received), lambda lists: list(set().union(*lists))))

    def wait_for_all(self, topic: str) -> None:
        if self.rendezvous is not None:
            self.rendezvous.ask(topic, None, lambda posts: [None] * len(posts), Deadline(_SECONDS_FOR_THE_SCRIPT))

    def _asks(self) -> bool:
        if self.margin and not self.signals.received and self.time_limit.is_within(self.margin):
            self.signals.received.add(TIME_IS_UP)
        return bool(self.signals.received)
