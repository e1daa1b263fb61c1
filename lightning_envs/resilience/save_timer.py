"""Tell all ranks at the same boundary that a periodic or a spare save is due. Only rank 0's clock counts."""

import time
from collections.abc import Callable

from lightning_envs.core.deadline import Deadline
from lightning_envs.rendezvous.rendezvous import Rendezvous
from lightning_envs.resilience.agreement import Agreement

# Each spare leaves a file of every rank on shared storage, so they are few even where they cost next to nothing.
_FEWEST_SECONDS_TO_A_SPARE = 2.0
_MOST_SPARES_AN_INTERVAL = 30
_SHARE_FOR_SPARES = 0.01


class SaveTimer:
    def __init__(
        self, seconds: float, rendezvous: Rendezvous | None, name: str, can_take_spare: Callable[[], bool]
    ) -> None:
        self._seconds = seconds
        self._rendezvous = rendezvous
        self._name = name
        self._can_take_spare = can_take_spare
        self._rounds = 0
        self._agreement: Agreement | None = None
        # On rank 0: the save that is due is only a spare.
        self.is_spare = False
        self._looked, self._seconds_agreeing = time.monotonic(), 0.0
        self.restart()

    def is_due(self, boundary: int) -> bool:
        start, asks = time.monotonic(), False
        if self._rendezvous is None or self._rendezvous.launch.rank == 0:
            is_periodic = self._interval.passed
            self.is_spare = not is_periodic and self._next_spare.passed and self._can_take_spare()
            asks = is_periodic or self.is_spare
        is_due = asks if self._agreement is None else self._agreement.stops_at(boundary, asks=asks)
        self._looked = time.monotonic()
        self._seconds_agreeing += asks * (self._looked - start)
        return is_due

    def restart(self) -> None:
        """Right after the save, whose cost sets the time until the next spare."""
        self.close()
        self._rounds += 1
        if self._rendezvous is not None:
            self._agreement = Agreement(self._rendezvous, f"{self._name}/save-{self._rounds}")
        if not self.is_spare:
            self._interval = Deadline(self._seconds)
        cost, self._seconds_agreeing = self._seconds_agreeing + time.monotonic() - self._looked, 0.0
        self._next_spare = Deadline(
            max(_FEWEST_SECONDS_TO_A_SPARE, self._seconds / _MOST_SPARES_AN_INTERVAL, cost / _SHARE_FOR_SPARES)
        )

    def close(self) -> None:
        if self._agreement is not None:
            self._agreement.close()
            self._agreement = None
