"""A stop within a stretch in which ranks need not keep in step, such as one loader of a validation.

A rank that is behind cannot simply stop: one that is ahead may wait for it in a collective. Nor can it be sure to catch
up before the deadline. So it halts for a while, and stops if all the others come to a halt too.
"""

import contextlib
import time
from collections.abc import Callable

import torch

from lightning_envs.core.deadline import Deadline
from lightning_envs.rendezvous.rendezvous import Rendezvous
from lightning_envs.resilience.agreement import Agreement

# A rank that has not entered by then is taken to have no such stretch.
_SECONDS_TO_ENTER = 2.0
_SECONDS_TO_HALT = 10.0
# Of all waiting ranks together.
_MOST_POLLS_A_SECOND = 10_000


class Stretch:
    def __init__(self, rendezvous: Rendezvous, agreement: Agreement, end: int) -> None:
        """`end` is its last boundary. Ranks may pass different numbers of boundaries before that."""
        self._client = rendezvous.client
        self._world_size = rendezvous.launch.world_size
        self._agreement = agreement
        self._key = f"{agreement.key}/{end}"
        self._end = end
        self._has_halted = self._is_done = False
        with contextlib.suppress(RuntimeError):
            self._client.count(f"{self._key}/entered")

    def stops_at(self, boundary: int, *, asks: bool, passes: bool = True) -> bool:
        furthest = self._agreement.furthest(boundary, asks=asks, passes=passes)
        is_ahead, is_behind = boundary > furthest, boundary < furthest < self._end
        if (is_ahead or is_behind) and not self._has_halted:
            with contextlib.suppress(RuntimeError):
                self._halt()
                return is_ahead or self._do_all_halt()
        return is_ahead

    def wait_at_end(self, stops: Callable[[], bool]) -> None:
        """Wait for the others, or for a stop. Beyond here this rank may block in a collective, and could not stop."""
        patience = Deadline.start()
        with contextlib.suppress(RuntimeError):
            self._is_done, done = True, self._client.count(f"{self._key}/done")
            while done < self._world_size and not (stops() or self._agreement.is_holding or patience.passed):
                if patience.elapsed > _SECONDS_TO_ENTER and done >= self._client.count(f"{self._key}/entered", 0):
                    return
                self._pause(patience)
                done = self._client.count(f"{self._key}/done", 0)

    def leave(self) -> None:
        """The others must not wait for a rank that had nothing to do here. The last to leave clears up."""
        with contextlib.suppress(RuntimeError):
            if not self._is_done:
                self._client.count(f"{self._key}/done")
            if self._client.count(f"{self._key}/left") == self._world_size:
                self._client.delete(*(f"{self._key}/{name}" for name in ("done", "entered", "left")))

    def _halt(self) -> None:
        self._has_halted = True
        # NCCL only queues a collective, so a rank that has passed one may still need the others for it.
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        if self._client.count(f"{self._key}/halted") == self._world_size:
            self._client.put_first(f"{self._key}/all halt", True)

    def _do_all_halt(self) -> bool:
        """The first answer counts for all, whether it is the last rank's to halt or the first's to give up."""
        key, patience = f"{self._key}/all halt", Deadline(_SECONDS_TO_HALT)
        while self._client.peek(key) is None and not patience.passed:
            self._pause(patience)
        return bool(self._client.put_first(key, False))

    def _pause(self, patience: Deadline) -> None:
        time.sleep(self._world_size / _MOST_POLLS_A_SECOND)
        patience.pause(max(0.05, self._world_size / 1000))
