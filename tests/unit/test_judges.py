"""Two watchdogs in one process, for an order of events that a real launch brings only by chance."""

import os
import threading
import time
from types import SimpleNamespace

import pytest

from lightning_envs.resilience.watchdog import ending, judge
from lightning_envs.resilience.watchdog.peers import Listener, Peer
from lightning_envs.resilience.watchdog.pulse import Pulse
from lightning_envs.resilience.watchdog.watch import Watch

LIMIT = 0.5


@pytest.mark.parametrize(("seconds_to_be_ended", "enders"), [(60, [0]), (0.5, [0, 1])])
def test_a_rank_that_outlives_the_judge_gives_a_verdict_only_if_it_is_never_ended(
    monkeypatch, seconds_to_be_ended, enders
):
    monkeypatch.setattr(ending, "MOST_SECONDS", seconds_to_be_ended)
    listeners = [Listener(dumps=False) for _ in range(2)]
    peers = [Peer(n, "host", "127.0.0.1", each.port, 0, os.getpid(), 0, None) for n, each in enumerate(listeners)]
    ended, has_ended = [], threading.Event()

    def watch(rank):
        def be_killed_first(*_):
            ended.append(rank)
            listeners[rank].close()
            has_ended.set()

        pulse, policy = Pulse(lambda: True), SimpleNamespace(action="exit", carry_out=be_killed_first)
        pulse.has_had_a_batch = True
        return Watch(pulse, judge.Court(LIMIT, peers, [0, 1], None), policy, rank, listeners[rank], "key")

    watches = [watch(0), watch(1)]
    try:
        assert has_ended.wait(20)
        time.sleep(3)
    finally:
        for each in watches:
            each.close()
    assert ended == enders
