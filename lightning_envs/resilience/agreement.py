"""Let all ranks stop at the same place after a signal to any of them, at no cost to the steps before.

A rank cannot simply wait at its next boundary: another may have passed it, and wait in a collective. So a thread on
each rank, once it hears of the signal, reports the last boundary that its rank passed and holds it at the next. All
stop at the first boundary after the furthest report.
"""

import contextlib
import threading
import time
from collections.abc import Callable

from lightning_envs.core.deadline import Background, Deadline, timeout_seconds
from lightning_envs.core.errors import LaunchTimeout
from lightning_envs.rendezvous.rendezvous import Rendezvous
from lightning_envs.rendezvous.store import StoreClient, Unreachable

# Reported by a rank that has finished training.
_NEVER = 2**200
# A rank that has not entered a stretch by then is taken to have none.
_SECONDS_TO_ENTER = 2.0


class Agreement:
    def __init__(self, rendezvous: Rendezvous, name: str) -> None:
        self._client = rendezvous.client
        self._key = f"{rendezvous.nonce}/stop/{name}"
        self._world_size = rendezvous.launch.world_size
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._passed = 0
        self._asked = False
        self._held = False
        self._closed = False
        self._watching = Background(lambda: self._watch(rendezvous.client))

    def stops_at(self, boundary: int, *, asks: bool, passes: bool = True) -> bool:
        """Call this at every boundary, with numbers that rise and mean the same on all ranks."""
        with self._lock:
            self._asked = self._asked or asks
            if not (self._held or self._asked):
                self._passed = boundary if passes else self._passed
                return False
        self._wake.set()
        if not self._watching.wait(seconds := timeout_seconds()):
            raise LaunchTimeout(f"The ranks did not agree on where to stop within {seconds:g} s; one may have died.")
        return boundary > self._watching.result()

    def enter(self, end: int) -> None:
        """Begin a stretch whose length may differ between ranks, such as a validation. `end` is its last boundary."""
        with contextlib.suppress(RuntimeError):
            self._client.count(f"{self._key}/{end}/entered")

    def wait_at(self, end: int, stops: Callable[[], bool]) -> None:
        """Wait for the others, or for a stop. Beyond here this rank may block in a collective, and could not stop."""
        patience = Deadline.start()
        with contextlib.suppress(RuntimeError):
            done = self._client.count(f"{self._key}/{end}/done")
            while done < self._world_size and not (stops() or self._held or patience.passed):
                if patience.elapsed > _SECONDS_TO_ENTER and done >= self._client.count(f"{self._key}/{end}/entered", 0):
                    return
                patience.pause(max(0.05, self._world_size / 1000))
                done = self._client.count(f"{self._key}/{end}/done", 0)

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._watching.wait(10)

    def _watch(self, shared: StoreClient) -> int:
        # If the store is gone, so is rank 0, and the next collective will say so.
        with contextlib.suppress(RuntimeError, Unreachable):
            client = shared.another()
            # About a thousand requests a second at most, from all ranks together.
            while not (self._closed or self._asked or client.peek(f"{self._key}/asked")):
                self._wake.wait(max(0.1, self._world_size / 1000))
            return self._decide(client)
        return _NEVER

    def _decide(self, client: StoreClient) -> int:
        with self._lock:
            self._held = True
        client.enlist(f"{self._key}/passed", _NEVER if self._closed else self._passed)
        if not self._closed:
            client.put(f"{self._key}/asked", True)
        if client.count(f"{self._key}/reports") == self._world_size:
            client.put(f"{self._key}/furthest", max(client.enlisted(f"{self._key}/passed")))
        while (furthest := client.peek(f"{self._key}/furthest")) is None and not self._closed:
            time.sleep(max(0.005, self._world_size / 10_000))
        return _NEVER if furthest is None else int(furthest)
