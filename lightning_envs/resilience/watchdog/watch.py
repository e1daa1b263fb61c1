"""The watchdog of one rank: a thread that answers the other ranks, and one that judges."""

import os
import threading
import time
from collections.abc import Callable
from typing import Any

from lightning_envs.core.deadline import Background
from lightning_envs.core.log import log
from lightning_envs.resilience.watchdog import ending, evidence, peers
from lightning_envs.resilience.watchdog.ending import Policy
from lightning_envs.resilience.watchdog.judge import Court, Judge, StragglerWatch
from lightning_envs.resilience.watchdog.pulse import Pulse
from lightning_envs.resilience.watchdog.verdict import Answers
from lightning_envs.runs.history import StallNote

_BEAT = 0.25


class Watch:
    def __init__(
        self, pulse: Pulse, court: Court, policy: Policy, rank: int, listener: peers.Listener | None, key: str
    ) -> None:
        """`listener` is None for a single process. `key` is known to all ranks, and to no one else."""
        self._pulse = pulse
        self._court = court
        self._policy = policy
        self._own = next(peer for peer in court.peers if peer.rank == rank)
        self._others = [peer for peer in court.peers if peer.rank != rank]
        self._listener = listener
        self._key = key
        self._witness = evidence.Witness(pulse, self._own.stack_file)
        self._judge = Judge(court, rank, pulse, self._ask, self._act)
        self._closed = threading.Event()
        # Held while the launch is being ended, so that the main thread does not leave first.
        self._ending = threading.Lock()
        self._pid = os.getpid()
        self._threads = [Background(lambda work=work: self._surviving(work)) for work in (self._beat, self._judge_on)]  # type: ignore[misc]

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self._closed.set()
        if self._ending.acquire(timeout=ending.MOST_SECONDS):
            self._ending.release()
        if self._listener is not None:
            self._listener.close()
        if self._threads[0].wait(1):
            self._pulse.look(self._court.limit)
            self._judge.note_any_recovery()

    def _surviving(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            if not self._closed.is_set():
                self._step_aside(repr(error))

    def _step_aside(self, reason: str) -> None:
        """All ranks must, or this one's silence would be held against it."""
        log.warning("The watchdog has failed, and training goes on without it: %s", reason)
        self._closed.set()
        if self._listener is not None:
            self._listener.close()
            peers.ask(self._others, {"topic": "step aside", "key": self._key}, 1)

    def _beat(self) -> None:
        while not self._closed.is_set():
            end = time.monotonic() + _BEAT
            while (left := end - time.monotonic()) > 0 and not self._closed.is_set():
                self._listener.serve(left, self._key, self._answer) if self._listener else self._closed.wait(left)
            self._pulse.look(self._court.limit)

    def _judge_on(self) -> None:
        is_first = self._own.rank == self._court.judges[0] and bool(self._others)
        stragglers = StragglerWatch(self._court, self._pulse, self._ask) if is_first else None
        if is_first and self._is_behind_a_firewall():
            self._step_aside("the ranks cannot reach each other's ports")
        while not self._closed.wait(_BEAT / 2):
            self._judge.look()
            if stragglers is not None:
                stragglers.look()

    def _is_behind_a_firewall(self) -> bool:
        """The ranks have only just met, so none is cut off."""
        sample = [peer for peer in self._others if peer.rank in self._court.judges and peer.host != self._own.host]
        answers = peers.ask(sample, {"topic": "pulse", "key": self._key}, 5) if sample else {}
        return any(answer.get("silent") == peers.UNREACHABLE for answer in answers.values())

    def _ask(self, question: dict[str, Any], seconds: float) -> Answers:
        """This rank answers too."""
        own = Background(lambda: self._answer(question))
        answers = peers.ask(self._others, {**question, "key": self._key}, seconds) if self._others else {}
        if not own.wait(seconds) or self._closed.is_set():
            return {**answers, self._own.rank: {"silent": peers.GONE}}
        answers[self._own.rank] = {**own.result(), "asked": 0.0, "heard": time.time()}
        return {rank: {"silent": peers.GONE} if each.get("outside") else each for rank, each in answers.items()}

    def _answer(self, question: dict[str, Any]) -> dict[str, Any]:
        answer: dict[str, Any] = {}
        if question["topic"] == "end":
            ending.end_this_rank(question["frozen"], question["status"])
        elif question["topic"] == "adjourn":
            self._judge.adjourn()
        elif question["topic"] == "step aside":
            self._closed.set()
        elif question["topic"] == "arrivals":
            answer = evidence.arrivals(question["most"])
        # A rank that is making progress is not disturbed: its answer ends the suspicion.
        elif question["topic"] == "evidence" and self._pulse.idle > self._court.limit / 2:
            answer = self._witness.of_stall()
        return {**answer, "idle": self._pulse.idle, "outside": self._pulse.is_outside}

    def _act(self, answers: Answers, note: StallNote) -> None:
        is_ended = self._policy.action != "report"
        silent = [
            peer for peer in self._others if answers[peer.rank].get("silent") in (peers.FROZEN, peers.UNREACHABLE)
        ]
        frozen = [(peer.pid, peer.started) for peer in silent if answers[peer.rank]["silent"] == peers.FROZEN]
        live = [peer for peer in self._others if peer not in silent]

        def tell_the_ranks(status: int) -> None:
            peers.ask(live, {"topic": "end", "frozen": frozen, "status": status, "key": self._key}, 1)
            ending.end_this_rank(frozen, status)

        with self._ending:
            note.write(ended_the_job=is_ended)
            if is_ended:
                peers.ask(live, {"topic": "adjourn", "key": self._key}, 1)
                self._policy.carry_out({answers[peer.rank]["silent"] for peer in silent}, tell_the_ranks)
