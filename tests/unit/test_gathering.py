"""Three nodes of three forked ranks, which gather as those of a large job do."""

import contextlib
import os
import random
import signal
import socket
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import lightning_envs as envs
from lightning_envs.core.deadline import Deadline
from lightning_envs.rendezvous import coordinator, gathering
from lightning_envs.resilience.agreement import Agreement
from lightning_envs.session import session
from tests.unit.forked import Rank, layout, meet, run, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
LAYOUT = [(rank // 3, 3, 3, True) for rank in range(9)]


@pytest.fixture
def nodes(monkeypatch, by_hand):
    monkeypatch.setattr(gathering, "FEWEST_RANKS", 9)

    def environs(ranks=range(9), **more):
        places = {rank: {"NODE_RANK": rank // 3, "LOCAL_RANK": rank % 3, "LOCAL_WORLD_SIZE": 3} for rank in ranks}
        return [by_hand(rank, 9, **{**places[rank], **more}) for rank in ranks]

    return environs


@pytest.fixture
def patient(monkeypatch):
    """So that no rank is late by chance, and a needless wait is a hang."""
    monkeypatch.setattr(gathering, "SECONDS_TO_GATHER", 100)


def posts():
    """By rank 0's count, once all have made theirs."""
    return meet().client.count("posts", 0) if envs.current().rank == 0 else None


def test_one_rank_a_host_connects_and_posts(nodes, patient):
    def work():
        return layout(), meet().client._store is not None, meet().neighbours, posts()

    layouts, connected, neighbours, counts = zip(*run(work, nodes()), strict=True)
    assert (list(layouts), counts[0]) == (LAYOUT, 4)
    assert [sum(connected[first : first + 3]) for first in (0, 3, 6)] == [3, 1, 1]
    assert neighbours == ([0], *[[1, 2]] * 2, *[[3, 4, 5]] * 3, *[[6, 7, 8]] * 3)


def test_later_exchanges_go_by_hosts_and_leave_nothing_behind(nodes, patient):
    def work():
        rendezvous, rank, seen = meet(), envs.current().rank, []
        for number in range(30):
            answer = rendezvous.ask("a test", rank, lambda posts: [post.data * 2 for post in posts], Deadline(30))
            assert (answer, envs.share(str(number), lambda: "x" * 2000)) == (rank * 2, "x" * 2000)
            seen.append(rank or rendezvous.client.store.num_keys())
        return max(seen), posts()

    (keys, count), *others = run(work, nodes(LOCAL_WORLD_SIZE=None))
    assert (others, count) == ([(rank, None) for rank in range(1, 9)], 8 + 60 * 3)
    assert keys < 30


def test_long_values_of_each_node(nodes):
    def work():
        return envs.share("a", lambda: str(envs.current().rank) * (2**20 - 2), scope="node")[-1]

    assert run(work, nodes()) == list("000333666")


def test_a_process_group_forms(nodes):
    def work():
        total = torch.tensor(envs.init_process_group("gloo").rank)
        dist.all_reduce(total)
        return total.item()

    assert run(work, nodes()) == [36] * 9


@pytest.mark.parametrize("seed", range(3))
def test_late_ranks_speak_for_themselves(monkeypatch, nodes, seed):
    monkeypatch.setattr(gathering, "SECONDS_TO_GATHER", 0.02)

    def work():
        pace, values = random.Random(f"{seed} {envs.current().rank}"), []
        for number in range(20):
            time.sleep(pace.uniform(0, 0.05))
            values.append(envs.share(str(number), lambda number=number: number))
        return layout(), values

    assert run(work, nodes()) == [(each, list(range(20))) for each in LAYOUT]


def test_ranks_in_containers_of_their_own_do_not_wait_for_each_other(monkeypatch, nodes, patient):
    monkeypatch.setattr(gathering, "namespace", os.getpid)
    assert run(lambda: (envs.share("a", lambda: 1), meet().neighbours), nodes()) == [(1, [n]) for n in range(9)]


def test_a_missing_rank_is_named_and_its_neighbours_are_not(nodes):
    for outcome in run(layout, nodes([0, 1, 2, 3, 5, 6, 7, 8], LIGHTNING_ENVS_TIMEOUT=4)):
        assert outcome.startswith("LaunchTimeout: Missing after 4 s: rank 4 at the rendezvous")


def test_each_rank_says_why_rank_zero_is_not_found(nodes):
    for rank, outcome in enumerate(run(layout, nodes(range(3, 9), LIGHTNING_ENVS_TIMEOUT=2)), 3):
        assert f"Rank {rank} on {socket.gethostname()} could not reach rank 0 within 2 s" in outcome


def test_two_neighbours_claim_one_rank(nodes):
    environs = nodes()
    environs[5]["RANK"] = "4"
    assert all("Two processes claim rank 4" in outcome for outcome in run(layout, environs))


@pytest.mark.parametrize("is_first", [True, False])
def test_an_error_before_the_rendezvous_reaches_the_neighbours(nodes, is_first):
    def work():
        time.sleep(0.3 * ((envs.current().rank == 4) != is_first))
        if envs.current().rank == 4:
            with session().telling_the_others(envs.current()):
                raise envs.LaunchError("No room")
        return layout()

    assert all("No room" in outcome for outcome in run(work, nodes()))


@pytest.fixture
def waiting(monkeypatch, nodes, patient):
    """The ranks of two nodes, once rank 3 has posted for its followers 4 and 5."""
    admit, arrive = coordinator.Coordinator._admit, gathering.arrive

    def admit_and_tell(self, message, *arguments):
        Path(f"admitted-{message['rank']}").touch()
        return admit(self, message, *arguments)

    def work():
        if envs.current().rank > 3:
            wait_for("arrived-3")
        return layout()

    def arrive_and_tell(*arguments):
        party = arrive(*arguments)
        Path(f"arrived-{envs.current().rank}").touch()
        return party

    monkeypatch.setattr(gathering, "arrive", arrive_and_tell)
    monkeypatch.setattr(coordinator.Coordinator, "_admit", admit_and_tell)
    monkeypatch.setattr(coordinator, "_RECEIPT_SECONDS", 2)
    ranks = [Rank(work, environ) for environ in nodes(range(6), LIGHTNING_ENVS_TIMEOUT=600)]
    for rank in range(1, 6):
        wait_for(f"admitted-{rank}")
    return ranks


def test_a_follower_is_killed_while_it_waits(waiting, nodes):
    waiting[4].process.kill()
    assert waiting[4].outcome() == signal.SIGKILL
    run(layout, nodes(range(6, 9)))
    assert f"rank 4 on {socket.gethostname()} reported in and then went missing" in waiting[0].outcome()


def test_all_hear_that_a_delegate_is_killed(waiting):
    waiting.pop(3).process.kill()
    assert all(f"Another rank on {socket.gethostname()} left" in rank.outcome() for rank in waiting)


@pytest.mark.parametrize("victim", [0, 3, 4])
def test_ctrl_c_ends_the_wait_of_all(waiting, victim):
    os.kill(waiting[victim].process.pid, signal.SIGINT)
    assert all("KeyboardInterrupt" in rank.outcome() for rank in waiting)


def test_the_coordinator_is_killed(waiting):
    waiting[0].process.kill()
    assert all(f"ended while rank {rank} waited for it" in waiting[rank].outcome() for rank in range(1, 6))


@pytest.mark.parametrize("seconds_to_connect", [0, 1])
def test_all_neighbours_say_that_rank_zero_is_late(nodes, seconds_to_connect):
    def work():
        connect = (client := meet().client).another
        client.another = lambda: time.sleep(seconds_to_connect) or connect()
        return envs.share("a", lambda: time.sleep(4), timeout=1)

    for rank, outcome in enumerate(run(work, nodes())[1:], 1):
        assert outcome.startswith(f"LaunchTimeout: Rank {rank} waited 1 s for rank 0 to reach share")


def steps(agreement, seed, askers, last=5000):
    rank = envs.current().rank
    pace, boundary = random.Random(f"{seed} {rank}"), 1
    while boundary < last and not agreement.stops_at(boundary, asks=rank in askers and boundary >= 40):
        time.sleep(pace.uniform(0, 0.001 * (rank + 1)))
        boundary += 1
    agreement.close()
    return boundary


@pytest.mark.parametrize("askers", [[0], [2], [3], [4], [5], list(range(9))], ids=str)
def test_all_ranks_stop_at_one_boundary(nodes, patient, askers):
    def work():
        boundaries = [steps(Agreement(meet(), f"save-{number}"), number, askers) for number in range(2)]
        envs.share("all have stopped", int)
        return tuple(boundaries)

    (boundaries,) = set(run(work, nodes()))
    assert all(40 <= boundary < 5000 for boundary in boundaries)


@pytest.mark.parametrize("finisher", [3, 4], ids=["the delegate", "a follower"])
def test_no_rank_stops_once_one_has_finished(nodes, patient, finisher):
    def work():
        rendezvous, rank = meet(), envs.current().rank
        time.sleep(0.3 * (rank != 3))
        agreement = Agreement(rendezvous, "fit")
        time.sleep(0.5)
        if rank == finisher:
            agreement.close()
            Path("finished").touch()
        wait_for("finished")
        boundary = 200 if rank == finisher else steps(agreement, 0, [5], last=200)
        envs.share("all have finished", int)
        return boundary

    assert run(work, nodes()) == [200] * 9


def test_other_users_cannot_read_the_name():
    with contextlib.closing(gathering.arrive("secret", 2)):
        addresses = Path("/proc/net/unix").read_text(errors="replace")
    assert ("@lightning_envs/" in addresses, "@lightning_envs/secret" in addresses) == (True, False)


def test_a_rank_follows_no_other_user(monkeypatch):
    with contextlib.closing(gathering.arrive(f"users/{os.getpid()}", 2)):
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        assert isinstance(gathering.arrive(f"users/{os.getpid()}", 2), gathering.Delegate)


def test_a_delegate_admits_no_other_user(monkeypatch):
    delegate, follower = (gathering.arrive(f"users/{os.getpid()}", 2) for _ in range(2))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with contextlib.closing(delegate), contextlib.closing(follower):
        delegate.admit(True, 0.3)
        assert (delegate.followers, follower.receive(5)) == ([], None)
