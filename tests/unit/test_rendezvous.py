"""Several ranks as real processes on loopback. These need neither root nor a cluster."""

import json
import os
import random
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import lightning_envs as envs
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.route import derive_ports
from lightning_envs.rendezvous import coordinator, group, store
from lightning_envs.resilience.agreement import Agreement
from tests.unit.environs import srun
from tests.unit.forked import Rank, layout, meet, run, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def test_the_nodes_are_worked_out(by_hand):
    environs = [by_hand(rank, 3, LOCAL_RANK=local_rank) for rank, local_rank in enumerate([0, 1, 0])]
    assert run(layout, environs) == [(0, 2, 2, False), (0, 2, 2, False), (1, 2, 1, False)]


def test_values_and_the_run_id_are_the_same_on_all_ranks(by_hand):
    def work():
        time.sleep(0.3 * (envs.current().rank == 0))
        return envs.share("pid", os.getpid), envs.run_id(), envs.share("large", lambda: "x" * 10**5)

    ranks = [Rank(work, by_hand(rank, 4)) for rank in range(4)]
    (outcome,) = {rank.outcome() for rank in ranks}
    assert (outcome[0], len(outcome[2])) == (ranks[0].process.pid, 10**5)


def test_tasks_that_call_different_gpus_by_the_same_names_divide_them(by_hand, monkeypatch):
    """As under `--gpu-bind=closest` with device cgroups: ranks 0 and 2 share two GPUs, and ranks 1 and 3 two others."""

    def properties(index):
        return SimpleNamespace(uuid=f"{envs.current().rank % 2}-{index}")

    for name, mock in {"is_available": lambda: 1, "is_initialized": lambda: 1, "init": int}.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    environs = [by_hand(rank, 4, LOCAL_RANK=rank, CUDA_VISIBLE_DEVICES="0,1") for rank in range(4)]
    assert run(lambda: group.choose_gpu(meet(), 2, Deadline(30)), environs) == [0, 0, 1, 1]


@pytest.mark.parametrize("character", ["\x7f", '"', "é", "\udcff"])
def test_the_largest_value_arrives_whatever_it_is_made_of(by_hand, character):
    value = character * (
        (2**20 - 2) // len(json.dumps(character, ensure_ascii=False)[1:-1].encode(errors="surrogatepass"))
    )
    assert run(lambda: envs.share("a", lambda: value) == value, [by_hand(rank, 2) for rank in range(2)]) == [True] * 2


def test_threads_share_values_in_any_order(by_hand):
    def work():
        rank, made = envs.current().rank, []
        names = random.Random(rank).sample([*"abcdef"] * 2, 12)

        def share(name):
            time.sleep(random.Random(f"{rank}{name}").random() / 5)
            return envs.share(name, lambda: made.append(name) or time.sleep(0.05) or f"{name} of {rank}")

        with ThreadPoolExecutor(12) as pool:
            return sorted(pool.map(share, names)), len(made)

    values = sorted([f"{name} of 0" for name in "abcdef"] * 2)
    assert run(work, [by_hand(rank, 3) for rank in range(3)]) == [(values, 6), (values, 0), (values, 0)]


def test_a_thread_whose_call_no_other_rank_makes_gives_up(by_hand):
    def work():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(envs.share, str(envs.current().rank), int, timeout=2).result()

    # The first to give up may take the store with it.
    kinds = {outcome.partition(":")[0] for outcome in run(work, [by_hand(rank, 2) for rank in range(2)])}
    assert kinds - {"LaunchError"} == {"LaunchTimeout"}


def test_rank_zero_gets_the_run_id_without_the_others(by_hand):
    def work():
        if envs.current().rank == 0:
            Path("early").write_text(envs.run_dir("runs").name)
        wait_for("early")
        return envs.share("a", lambda: 1), envs.run_id()

    assert run(work, [by_hand(rank, 2) for rank in range(2)]) == [(1, Path("early").read_text())] * 2


def test_rank_zero_serves_the_run_id_while_it_does_something_else(by_hand):
    def work():
        if envs.current().rank == 1:
            wait_for("0")
        Path(str(envs.current().rank)).write_text(run_id := envs.run_id())
        wait_for("1")
        return run_id

    assert len(set(run(work, [by_hand(rank, 2) for rank in range(2)]))) == 1
    assert Path("0").read_text() == Path("1").read_text()


def test_a_process_group_forms_on_the_store(by_hand):
    def work():
        total = torch.tensor(envs.init_process_group("gloo").rank + 1)
        dist.all_reduce(total)
        return total.item()

    assert run(work, [by_hand(rank, 3) for rank in range(3)]) == [6, 6, 6]


@pytest.mark.usefixtures("by_hand")
def test_a_port_that_is_taken_is_passed_over():
    job = os.getpid()
    taken = derive_ports(f"slurm/{job}/0/0")[0]
    with socket.create_server(("", taken)):
        first, second = run(lambda: meet().launch.main_port, [srun((2,), rank, SLURM_JOB_ID=job) for rank in range(2)])
    assert first == second in set(derive_ports(f"slurm/{job}/0/0")) - {taken}


def test_missing_ranks_are_named_to_all(by_hand):
    for outcome in run(layout, [by_hand(rank, 4, LIGHTNING_ENVS_TIMEOUT=2 + 20 * rank) for rank in range(2)]):
        assert outcome.startswith("LaunchTimeout: Missing after 2 s: ranks 2-3 at the rendezvous")


@pytest.mark.parametrize(
    ("places", "message"),
    [([(0, 3), (1, 3), (1, 3)], "Two processes claim rank 1"), ([(0, 2), (1, 3)], "disagree on the world size")],
)
def test_contradictions_end_all_ranks(by_hand, places, message):
    assert all(message in outcome for outcome in run(layout, [by_hand(*place) for place in places]))


@pytest.mark.usefixtures("by_hand")
def test_an_error_before_the_rendezvous_reaches_the_others():
    modes = enumerate(["auto", "nonsense"])
    outcomes = run(
        envs.run_id, [srun((2,), rank, SLURM_JOB_ID=os.getpid(), LIGHTNING_ENVS=mode) for rank, mode in modes]
    )
    assert all("LIGHTNING_ENVS='nonsense' is not valid" in outcome for outcome in outcomes)


@pytest.fixture
def waiting(monkeypatch, by_hand):
    """Ranks 0 and 1 of three, once rank 0 has read rank 1's post."""
    admit = coordinator.Coordinator._admit

    def admit_and_tell(*arguments):
        Path("admitted").touch()
        return admit(*arguments)

    monkeypatch.setattr(coordinator.Coordinator, "_admit", admit_and_tell)
    monkeypatch.setattr(coordinator, "_RECEIPT_SECONDS", 1)
    ranks = [Rank(layout, by_hand(rank, 3, LIGHTNING_ENVS_TIMEOUT=600)) for rank in range(2)]
    wait_for("admitted")
    return ranks


def test_a_participant_is_killed_while_it_waits(waiting, by_hand):
    waiting[1].process.kill()
    assert waiting[1].outcome() == signal.SIGKILL
    Rank(layout, by_hand(2, 3))
    assert f"rank 1 on {socket.gethostname()} reported in and then went missing" in waiting[0].outcome()


def test_the_coordinator_is_killed_while_a_participant_waits(waiting):
    waiting[0].process.kill()
    assert "ended while rank 1 waited for it at the rendezvous" in waiting[1].outcome()


@pytest.mark.parametrize("victim", [0, 1])
def test_ctrl_c_ends_the_wait_of_all(waiting, victim):
    os.kill(waiting[victim].process.pid, signal.SIGINT)
    assert all("KeyboardInterrupt" in rank.outcome() for rank in waiting)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_handler_of_sigterm_runs_during_the_wait(request, victim):
    """Python runs it only if the main thread is not blocked inside the store's client."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("handled"))
    ranks = request.getfixturevalue("waiting")
    ranks[victim].process.terminate()
    assert ranks[victim].outcome() == "SystemExit: handled"


@pytest.mark.parametrize("seed", range(3))
def test_all_ranks_stop_at_one_boundary(by_hand, seed):
    def work():
        rank, received = envs.current().rank, set()
        pace, agreement = random.Random(seed * 3 + rank), Agreement(meet(), "fit")
        boundary = 1
        while not agreement.stops_at(boundary, asks=bool(received)) and boundary < 5000:
            time.sleep(pace.uniform(0, 0.002 * (rank + 1)))
            boundary += 1
            if (rank, boundary) == (seed, 20):
                received.add(signal.SIGUSR1)
        agreement.close()
        envs.share("all have stopped", int)
        return boundary

    (boundary,) = set(run(work, [by_hand(rank, 3) for rank in range(3)]))
    assert 20 <= boundary < 5000


@pytest.mark.parametrize("is_asked", [False, True])
def test_an_agreement_is_silent_and_leaves_nothing_in_the_store(monkeypatch, by_hand, is_asked):
    """It also outlasts the longest wait that torch can count."""
    monkeypatch.setattr(store, "LONGEST_SECONDS", 0.2)
    monkeypatch.setattr(store, "_SECONDS_PAST_A_TURN", 0.05)

    def work():
        rendezvous = meet()
        agreement = Agreement(rendezvous, "fit")
        with patch.object(store.StoreClient, "peek") as peek:
            time.sleep(0.6)
        envs.share("all have waited", int)
        stops = agreement.stops_at(1, asks=is_asked)
        agreement.close()
        envs.share("all have closed", int)
        keys = [f"{topic}/{rank}" for topic in ("asked", "furthest") for rank in range(2)] + ["reports", "askers"]
        left = [key for key in keys if rendezvous.client.peek(f"{agreement.key}/{key}") is not None]
        envs.share("all have looked", int)
        return stops, peek.call_count, [key for key in left if not (is_asked and key.startswith("asked/"))]

    assert run(work, [by_hand(rank, 2) for rank in range(2)]) == [(is_asked, 0, [])] * 2
