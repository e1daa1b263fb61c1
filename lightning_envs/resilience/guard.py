"""Stop all ranks together after a signal, and have the job run again."""

import logging
import signal
import time
from collections.abc import Callable
from typing import Any, NoReturn

from lightning_envs.core.deadline import Deadline
from lightning_envs.core.job import Job
from lightning_envs.core.log import log
from lightning_envs.rendezvous.exchange import Post
from lightning_envs.rendezvous.rendezvous import Rendezvous
from lightning_envs.resilience.agreement import Agreement
from lightning_envs.resilience.signals import Signals, blocked
from lightning_envs.schedulers.base import Scheduler

_SECONDS_FOR_THE_SCHEDULER_TO_END_US = 5.0
# A stretch that ends by then, such as a short validation, is not cut off.
_SECONDS_TO_END_A_STRETCH = 3.0


class Guard:
    """Watches over one stretch of training. `rendezvous` is None for a single process."""

    def __init__(self, signals: Signals, scheduler: Scheduler, job: Job, rendezvous: Rendezvous | None) -> None:
        self.signals = signals
        self.job = job
        self._scheduler = scheduler
        self._rendezvous = rendezvous
        self._agreement: Agreement | None = None
        self._patience: Deadline | None = None

    def watch(self, name: str) -> None:
        if self._rendezvous is not None:
            self._agreement = Agreement(self._rendezvous, name)

    def stops_at(self, boundary: int, *, in_stretch: bool = False, passes: bool = True) -> bool:
        """Call this at every boundary, with numbers that rise and mean the same on all ranks."""
        asks = bool(self.signals.received)
        if asks and in_stretch:
            self._patience = self._patience or Deadline(_SECONDS_TO_END_A_STRETCH)
            asks = self._patience.passed
        return asks if self._agreement is None else self._agreement.stops_at(boundary, asks=asks, passes=passes)

    def enter_stretch(self, end: int) -> None:
        """Ranks may pass different numbers of boundaries before `end`."""
        if self._agreement is not None:
            self._agreement.enter(end)

    def stops_at_end_of_stretch(self, end: int) -> bool:
        if self._agreement is None:
            return False
        self._agreement.wait_at(end, lambda: self.stops_at(end, in_stretch=True, passes=False))
        return self.stops_at(end, in_stretch=True)

    def close(self) -> None:
        if self._agreement is not None:
            self._agreement.close()
            self._agreement = None

    def by_rank_zero(self, topic: str, data: object, decide: Callable[[list[Any]], Any]) -> Any:
        """Once all ranks are here, call `decide` on rank 0 with the data of all, and return its result everywhere."""
        if self._rendezvous is None:
            return decide([data])

        def answer(posts: list[Post]) -> list[Any]:
            return [decide([post.data for post in posts])] * len(posts)

        return self._rendezvous.ask(topic, data, answer, Deadline.start())

    def signals_of_all(self, topic: str) -> set[int]:
        return set(self.by_rank_zero(topic, list(self.signals.received), lambda lists: list(set().union(*lists))))

    def leave(
        self, saved: str, by_hand: str, terminated: Callable[[int], BaseException], objection: str | None = None
    ) -> NoReturn:
        """After the save: requeue unless the job is being terminated or rank 0 has an `objection`, and exit.

        The texts are for the log. `terminated` makes the exception for an exit status after SIGTERM.
        """
        # Asked only now, since a cancellation may have come during the save.
        numbers = self.signals_of_all("the end of the save")
        if signal.SIGTERM in numbers:
            self._say(f"Got SIGTERM. {saved}. Not requeueing; if the scheduler does, the run resumes. {by_hand}")
            raise terminated(128 + signal.SIGTERM)
        if numbers & self.signals.held_back.keys():
            self._say(f"{saved}. Requeueing is up to submitit.")
            self.signals.received.update(numbers)
            self.signals.release_submitit()
        else:
            if objection is None:
                self._say(f"Got {signal.Signals(min(numbers)).name}. {saved}. Requeueing job {self.job.name}.")
            if (failure := self._requeue(objection)) is not None:
                self._say(f"The job was not requeued: {failure}\n{saved}. {by_hand}", logging.ERROR)
                raise self._exit(1, terminated)
        # Exiting first would let the batch script go on, or the launcher kill rank 0, before the scheduler acts.
        patience = Deadline(_SECONDS_FOR_THE_SCHEDULER_TO_END_US)
        while signal.SIGTERM not in self.signals.received and not patience.passed:
            time.sleep(0.05)
        raise self._exit(128 + min(numbers), terminated)

    def _exit(self, status: int, terminated: Callable[[int], BaseException]) -> BaseException:
        return terminated(status) if signal.SIGTERM in self.signals.received else SystemExit(status)

    def _requeue(self, objection: str | None) -> Any:
        def ask(_: list[Any]) -> str | None:
            if objection is not None or signal.SIGTERM in self.signals.received:
                return objection or "it got SIGTERM"
            # The scheduler answers by sending SIGTERM to the whole job, and its command must live to report success.
            with blocked({*self.signals.armed, signal.SIGTERM}):
                return self._scheduler.requeue(self.job)

        try:
            return self.by_rank_zero("the requeue", None, ask)
        except RuntimeError:
            # The requeue has already ended a rank.
            return None

    def _say(self, message: str, level: int = logging.WARNING) -> None:
        if self._rendezvous is None or self._rendezvous.launch.rank == 0:
            log.log(level, "%s", message)
