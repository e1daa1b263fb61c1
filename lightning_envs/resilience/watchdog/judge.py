"""Decide that the job has stalled, and report it. Rank 0 does, unless it is silent: then the next judge does.

While its own rank makes progress, a judge asks the others nothing about stalls.
"""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_envs.core import durations
from lightning_envs.core.deadline import Background, Deadline
from lightning_envs.core.log import log
from lightning_envs.resilience.watchdog import ending, peers, report, stragglers, verdict
from lightning_envs.resilience.watchdog.peers import Peer
from lightning_envs.resilience.watchdog.pulse import Pulse
from lightning_envs.resilience.watchdog.verdict import Answers
from lightning_envs.runs.history import StallNote

_SECONDS_FOR_A_PULSE = 1.0
_SECONDS_FOR_EVIDENCE = 1.5
# A rank that is no judge waits that much longer, and speaks only if no judge answers.
_SECONDS_FOR_THE_JUDGES = 1.0
_LONGEST_PAUSE = 600.0
_MOST_DUMPS = 16


@dataclass(frozen=True)
class Court:
    """What rank 0 has told this rank."""

    limit: float
    # All ranks, if this one is a judge; else the judges and itself.
    peers: list[Peer]
    # In order of precedence.
    judges: list[int]
    # The attempt's file in the history.
    history: str | None


class Judge:
    def __init__(
        self,
        court: Court,
        rank: int,
        pulse: Pulse,
        ask: Callable[[dict[str, Any], float], Answers],
        act: Callable[[Answers, StallNote], None],
    ) -> None:
        self._court = court
        self._rank = rank
        self._pulse = pulse
        self._ask = ask
        self._act = act
        self._hosts = {peer.rank: peer.host for peer in court.peers}
        self._is_judge = rank in court.judges
        self._seniors = court.judges[: court.judges.index(rank)] if self._is_judge else court.judges
        self._limit = court.limit + _SECONDS_FOR_THE_JUDGES * (not self._is_judge)
        # All three on the pulse's clock.
        self._last_progress = self._next_question = 0.0
        self._stalled_since: float | None = None
        self._note: StallNote | None = None
        self._recess = Deadline(0)

    def adjourn(self) -> None:
        """Another judge is ending the launch. The ranks that go last must not take what is left for a new stall."""
        self._recess = Deadline(ending.MOST_SECONDS)

    def look(self) -> None:
        pulse = self._pulse
        self._last_progress = max(self._last_progress, pulse.last_progress)
        idle, pause = pulse.clock - self._last_progress, max(self._limit / 10, len(self._hosts) / 200)
        if self._stalled_since is not None:
            if pulse.clock >= self._next_question:
                self._question("pulse", _SECONDS_FOR_A_PULSE, min(pause, max(1.0, len(self._hosts) / 200)))
            self.note_any_recovery()
        elif idle >= self._limit and pulse.clock >= self._next_question:
            self._examine()
        # A rank that misses the last question by chance must have been heard before.
        elif (
            self._is_judge and pause <= idle < self._limit - _SECONDS_FOR_A_PULSE and pulse.clock >= self._next_question
        ):
            self._question("pulse", _SECONDS_FOR_A_PULSE, min(pause, self._limit - idle))

    def note_any_recovery(self) -> None:
        """The pulse may have been told of progress since the last look."""
        self._last_progress = max(self._last_progress, self._pulse.last_progress)
        since = self._stalled_since
        if since is not None and self._note is not None and self._last_progress - since > self._limit / 2:
            log.warning("The stall is over, after %s.", durations.in_words(self._last_progress - since))
            self._note.write(cleared=time.time())
            self._stalled_since = self._note = None

    def _question(self, topic: str, patience: float, pause: float) -> Answers:
        asked = self._pulse.clock
        answers = self._ask({"topic": topic}, patience)
        idles = [answer["idle"] for answer in answers.values() if "silent" not in answer]
        self._last_progress = max(self._last_progress, asked - min(idles, default=math.inf))
        self._next_question = asked + pause
        return answers

    def _examine(self) -> None:
        if not self._is_judge:
            answers = self._question("pulse", _SECONDS_FOR_EVIDENCE, self._limit / 10)
            if any("silent" not in answers[rank] for rank in self._seniors):
                return
        answers = self._question("evidence", _SECONDS_FOR_EVIDENCE, self._limit / 10)
        idle = self._pulse.clock - max(self._last_progress, self._pulse.last_progress)
        is_heard = "silent" not in answers[self._rank]
        if idle < self._limit or not is_heard or any("silent" not in answers[rank] for rank in self._seniors):
            # It is due again when the last progress is as old as the limit.
            self._next_question = self._next_question if idle >= self._limit else 0
            return
        self._read_dumps(answers)
        found = verdict.judge(answers, self._hosts, self._rank)
        # The ranks that it does not know may be making progress.
        if (not self._is_judge and self._rank not in found.culprits) or not self._recess.passed:
            return
        log.error("%s", report.text(found, answers, self._hosts, idle))
        self._stalled_since = self._last_progress
        hosts = sorted({self._hosts[rank] for rank in found.culprits})
        self._note = StallNote(self._court.history, time.time() - idle, found.culprits, hosts, found.reason)
        self._act(answers, self._note)

    def _read_dumps(self, answers: Answers) -> None:
        """The file system may be what is stuck."""
        frozen = [peer for peer in self._court.peers if answers[peer.rank].get("silent") == peers.FROZEN]
        readings = {peer.rank: Background(functools.partial(peers.stack_of, peer)) for peer in frozen[:_MOST_DUMPS]}
        patience = Deadline(0.8)
        for rank, reading in readings.items():
            answers[rank]["stack"] = reading.result() if reading.wait(patience.left) else []


class StragglerWatch:
    """For rank 0. It looks after the first steps, and then ever more seldom."""

    def __init__(self, court: Court, pulse: Pulse, ask: Callable[[dict[str, Any], float], Answers]) -> None:
        self._hosts = {peer.rank: peer.host for peer in court.peers}
        self._pulse = pulse
        self._ask = ask
        self._pause = 1.0
        # The time and the number of steps at the last look.
        self._last: tuple[float, int] | None = None

    def look(self) -> None:
        now, steps = time.time(), self._pulse.steps
        if self._last is None:
            # The first steps are slow, and not equally so on all ranks.
            self._last = (now, steps) if steps > 1 else None
            return
        since, steps_before = self._last
        if now - since < self._pause or steps - steps_before <= stragglers.FEWEST_STEPS:
            return
        self._last, self._pause = (now, steps), min(4 * self._pause, _LONGEST_PAUSE)
        most = min(2000, max(200, 200_000 // len(self._hosts)))
        answers = self._ask({"topic": "arrivals", "most": most}, _SECONDS_FOR_EVIDENCE)
        seconds = (now - since) / (steps - steps_before)
        if all("silent" not in each for each in answers.values()) and (
            found := stragglers.find(answers, since, seconds)
        ):
            self._pause = math.inf
            log.warning(
                "Straggler: %s keeps the others waiting, step after step: for %.0f ms of each %.0f ms step (%.0f%%).",
                *(report.naming([found.rank], self._hosts), found.share * seconds * 1000, seconds * 1000),
                found.share * 100,
            )
