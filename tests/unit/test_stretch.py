"""A stop while ranks are far apart, with real processes on loopback."""

import time
from pathlib import Path

import pytest

import lightning_envs as envs
from lightning_envs.core.deadline import Deadline
from lightning_envs.resilience import stretch
from lightning_envs.resilience.agreement import Agreement
from tests.unit.forked import meet, run, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
END = 1000


def stop(pauses, by_hand, batch=lambda rank, boundary: None):
    """Each rank's boundary. The last rank asks at its 5th, once the first has passed its 30th."""

    def work():
        rendezvous, rank = meet(), envs.current().rank
        own = stretch.Stretch(rendezvous, agreement := Agreement(rendezvous, "fit"), END)
        for boundary in range(1, END):
            if asks := rank == 2 and boundary >= 5:
                wait_for("0-30")
            if own.stops_at(boundary, asks=asks):
                break
            Path(f"{rank}-{boundary}").touch()
            batch(rank, boundary)
            time.sleep(pauses[rank])
        envs.share("all have stopped", int)
        agreement.close()
        return boundary

    return run(work, [by_hand(rank, 3) for rank in range(3)])


def test_ranks_that_are_behind_stop_where_they_are(by_hand):
    first, second, third = stop([0.02, 0.2, 0.02], by_hand)
    assert (first > 30, second < first, third) == (True, True, 5)


def test_they_catch_up_with_a_rank_that_needs_them(by_hand, monkeypatch):
    def collective(rank, boundary):
        if (rank, boundary) == (0, 30):
            wait_for("1-30")
            wait_for("2-30")

    monkeypatch.setattr(stretch, "_SECONDS_TO_HALT", 0.3)
    assert stop([0.001, 0.03, 0.001], by_hand, collective) == [31] * 3


def test_a_stretch_leaves_nothing_in_the_store(by_hand):
    def work():
        rendezvous = meet()
        own = stretch.Stretch(rendezvous, agreement := Agreement(rendezvous, "fit"), END)
        keys = [f"{agreement.key}/{END}/{name}" for name in ("entered", "done", "left")]
        own.wait_at_end(lambda: False)
        done = rendezvous.client.count(keys[1], 0)
        own.leave()
        rendezvous.ask("all have left", None, lambda posts: [None] * len(posts), Deadline(20))
        left = [rendezvous.client.count(key, 0) for key in keys]
        rendezvous.ask("all have looked", None, lambda posts: [None] * len(posts), Deadline(20))
        agreement.close()
        return [done, *left]

    assert run(work, [by_hand(rank, 3) for rank in range(3)]) == [[3, 0, 0, 0]] * 3
