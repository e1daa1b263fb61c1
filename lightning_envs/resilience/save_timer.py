"""Tell all ranks at the same boundary that a periodic save is due. Only rank 0's clock counts."""

from lightning_envs.core.deadline import Deadline
from lightning_envs.rendezvous.rendezvous import Rendezvous
from lightning_envs.resilience.agreement import Agreement


class SaveTimer:
    def __init__(self, seconds: float, rendezvous: Rendezvous | None, name: str) -> None:
        self._seconds = seconds
        self._rendezvous = rendezvous
        self._name = name
        self._rounds = 0
        self._agreement: Agreement | None = None
        self.restart()

    def is_due(self, boundary: int) -> bool:
        if self._rendezvous is None or self._agreement is None:
            return self._interval.passed
        return self._agreement.stops_at(boundary, asks=self._rendezvous.launch.rank == 0 and self._interval.passed)

    def restart(self) -> None:
        self.close()
        self._interval, self._rounds = Deadline(self._seconds), self._rounds + 1
        if self._rendezvous is not None:
            self._agreement = Agreement(self._rendezvous, f"{self._name}/save-{self._rounds}")

    def close(self) -> None:
        if self._agreement is not None:
            self._agreement.close()
            self._agreement = None
