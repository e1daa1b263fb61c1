"""Let all ranks stop at the same place after a signal to any of them, at no cost to the steps before.

A rank cannot simply wait at its next boundary: another may have passed it, and wait in a collective. So a thread on
each rank, once it hears of the signal, reports the last boundary that its rank passed and holds it at the next. All
stop at the first boundary after the furthest report.

Until then the threads ask the store nothing. Each is blocked on a key of its own rank's, so that it can be freed alone;
or, in a large job, on the delegate of its host.
"""

import contextlib
import math
import threading

from lightning_envs.core import files
from lightning_envs.core.deadline import Background, Deadline, timeout_seconds
from lightning_envs.core.errors import LaunchTimeout
from lightning_envs.rendezvous.gathering import Channel, Delegate
from lightning_envs.rendezvous.rendezvous import Rendezvous
from lightning_envs.rendezvous.store import StoreClient, Unreachable

# Reported by a rank that has finished training.
_NEVER = 2**200
# When a delegate has finished training, its followers are about to, and need no connections of their own.
_SECONDS_TO_FINISH_TOO = 0.2


class Agreement:
    def __init__(self, rendezvous: Rendezvous, name: str) -> None:
        self._client = rendezvous.client
        self.key = f"{rendezvous.nonce}/stop/{name}"
        self._rank = rendezvous.launch.rank
        self._world_size = rendezvous.launch.world_size
        self._neighbours = rendezvous.neighbours
        self._party: Delegate | Channel | None = None
        self._lock = threading.Lock()
        self._passed = 0
        self._asked = False
        self.is_holding = False
        self._has_own_connection = False
        self._closed = threading.Event()
        self._watching = Background(lambda: self._watch(rendezvous.gather(files.digest(name))))

    def stops_at(self, boundary: int, *, asks: bool) -> bool:
        """Call this at every boundary, with numbers that rise and mean the same on all ranks."""
        return boundary > self.furthest(boundary, asks=asks)

    def furthest(self, boundary: int, *, asks: bool, passes: bool = True) -> int:
        """The last boundary that any rank passes, which is out of reach until a stop is asked for."""
        with self._lock:
            if not (self.is_holding or self._asked):
                if not asks:
                    self._passed = boundary if passes else self._passed
                    return _NEVER
                self._asked = True
                self._free([f"{self.key}/asked/{rank}" for rank in self._neighbours])
        if not self._watching.wait(seconds := timeout_seconds()):
            raise LaunchTimeout(f"The ranks did not agree on where to stop within {seconds:g} s; one may have died.")
        return self._watching.result()

    def close(self) -> None:
        """A thread that wakes from a call into torch as Python exits aborts the process."""
        patience = Deadline(10)
        with self._lock:
            self._closed.set()
        if isinstance(self._party, Channel):
            self._party.interrupt()
        if self._has_own_connection and not self._watching.wait(0):
            keys = self._keys_of(self._rank)
            try:
                self._free(keys).wait(patience.left)
            except RuntimeError:
                # Python 3.12.0 to 3.12.2 start no thread at exit.
                with contextlib.suppress(RuntimeError):
                    self._client.put_many(dict.fromkeys(keys, _NEVER))
        self._watching.wait(patience.left)

    def _keys_of(self, rank: int) -> list[str]:
        return [f"{self.key}/{topic}/{rank}" for topic in ("asked", "furthest")]

    def _free(self, keys: list[str]) -> Background[None]:
        """End the waits for these keys. In the background, since a call that never returns may hold the connection."""
        return Background(lambda: self._client.put_many(dict.fromkeys(keys, _NEVER)))

    def _tell_all(self, client: StoreClient, topic: str, value: int) -> None:
        client.put_many({f"{self.key}/{topic}/{rank}": value for rank in range(self._world_size)})

    def _watch(self, party: Delegate | Channel) -> int:
        self._party = party
        # If the store is gone, so is rank 0, and the next collective will say so.
        with contextlib.closing(party), contextlib.suppress(RuntimeError, Unreachable):
            return self._lead(party) if isinstance(party, Delegate) else self._follow(party)
        return _NEVER

    def _follow(self, delegate: Channel) -> int:
        if not self._closed.is_set() and delegate.receive(math.inf) and delegate.send([self._rank, self._hold()]):
            furthest = delegate.receive(math.inf)
            return self._hear_furthest(self._connect(), Delegate(), [self._rank]) if furthest is None else int(furthest)
        delegate.interrupt()
        self._closed.wait(_SECONDS_TO_FINISH_TOO)
        return self._lead(Delegate())

    def _lead(self, party: Delegate) -> int:
        client, (asked, _) = self._connect(), self._keys_of(self._rank)
        if self._has_own_connection:
            client.wait(asked)
        if self._closed.is_set():
            party.close()
        party.tell(True)
        own = self._hold()
        if (self._asked or party.followers) and client.count(f"{self.key}/askers") == 1:
            self._tell_all(client, "asked", True)
        reports = {self._rank: own, **dict(party.collect(timeout_seconds()))}
        client.enlist(f"{self.key}/passed", *reports.values())
        if client.count(f"{self.key}/reports", len(reports)) == self._world_size:
            if min(passed := client.enlisted(f"{self.key}/passed")) < _NEVER:
                self._tell_all(client, "furthest", max(passed))
            client.delete(*(f"{self.key}/{name}" for name in ("askers", "passed", "reports")))
        return self._hear_furthest(client, party, list(reports))

    def _hear_furthest(self, client: StoreClient, party: Delegate, ranks: list[int]) -> int:
        furthest = _NEVER if self._closed.is_set() else int(client.wait_for(self._keys_of(self._rank)[1]))
        # Then the value may be our own, and the followers must hear the true one by themselves.
        if self._closed.is_set():
            party.close()
            ranks = [self._rank]
        party.tell(furthest)
        client.delete(*(key for rank in ranks for key in self._keys_of(rank)))
        return furthest

    def _hold(self) -> int:
        """Hold this rank at its next boundary, and return the last that it has passed."""
        with self._lock:
            self.is_holding = True
        return _NEVER if self._closed.is_set() else self._passed

    def _connect(self) -> StoreClient:
        """A rank that has finished waits for nothing, so the shared connection will do."""
        with self._lock:
            self._has_own_connection = not self._closed.is_set()
        return self._client.another() if self._has_own_connection else self._client
