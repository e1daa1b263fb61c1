"""Find a rank that comes late to the collectives step after step. torch records when each rank entered them."""

import statistics
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from lightning_envs.resilience.watchdog.verdict import Answers

FEWEST_STEPS = 10
# It must be late in each of so many parts of the time that is looked at.
_PARTS = 4
_SMALLEST_SHARE = 0.2
_SMALLEST_SECONDS = 0.02


@dataclass(frozen=True)
class Straggler:
    rank: int
    # Of the others' time.
    share: float


def find(answers: Answers, since: float, seconds_a_step: float) -> Straggler | None:
    times = {rank: _on_our_clock(answer) for rank, answer in answers.items()}
    common = set.intersection(*map(set, times.values()))
    # For each collective: when the usual rank came, when the last one did, and which that was.
    waits = []
    for name in common:
        *earlier, (last_time, last_rank) = sorted((own[name], rank) for rank, own in times.items())
        if (usual := statistics.median(time for time, _ in earlier)) >= since:
            waits.append((usual, last_time, last_rank))
    if not waits:
        return None
    start, end = min(waits)[0], max(until for _, until, _ in waits)
    if end - start < (FEWEST_STEPS - 1) * seconds_a_step:
        return None
    lateness: dict[int, float] = defaultdict(float)
    for usual, until, rank in waits:
        lateness[rank] += until - usual
    rank = max(lateness, key=lateness.__getitem__)
    spans, part = sorted(wait[:2] for wait in waits if wait[2] == rank), (end - start) / _PARTS
    shares = [_covered(spans, start + n * part, start + (n + 1) * part) / part for n in range(_PARTS)]
    share = statistics.mean(shares)
    return (
        Straggler(rank, share)
        if min(shares) >= _SMALLEST_SHARE and share * seconds_a_step >= _SMALLEST_SECONDS
        else None
    )


def _on_our_clock(answer: dict[str, Any]) -> dict[str, float]:
    """A clock is trusted, unless it told a time before the question or after the answer."""
    error = answer["now"] - min(max(answer["now"], answer["asked"]), answer["heard"])
    return {name: time - error for name, time in answer["arrivals"].items()}


def _covered(spans: list[tuple[float, float]], start: float, end: float) -> float:
    """Collectives overlap, and one wait must count once."""
    total = 0.0
    for begins, ends in spans:
        if (length := min(ends, end) - max(begins, start)) > 0:
            total, start = total + length, ends
    return total
