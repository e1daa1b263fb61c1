"""The watchdog, on two NCCL ranks. NCCL only queues a collective, so a rank waits at some later line."""

import os
import re

import pytest

from tests.cluster.harness import TESTS
from tests.gpu.hosts import HOSTS, NEEDS_A_GPU, on_two_hosts

pytestmark = NEEDS_A_GPU
EXITS = {"LIGHTNING_ENVS_STALL": "8s", "LIGHTNING_ENVS_ON_STALL": "exit", "REPORTS": "reports"}


def run(**variables):
    done = on_two_hosts([TESTS / "scripts/stalling.py"], ".", {**os.environ, **EXITS, **variables})
    print(done.stderr)
    return done


@pytest.mark.parametrize(
    ("fault", "rank", "why", "more"),
    [
        ("sleep", 1, "stuck in its own work", {}),
        ("sleep", 0, "stuck in its own work", {}),
        ("sleep", 1, "stuck in its own work", {"STAGE": "loop"}),
        ("worker", 1, "DataLoader worker 0", {}),
    ],
)
def test_the_culprit_is_named_and_the_job_ends(fault, rank, why, more):
    done = run(FAULT=fault, CULPRIT=str(rank), **more)
    (verdict,) = re.findall("Stall: .*", done.stderr)
    assert re.match(f"Stall: Rank {rank} on {HOSTS[rank]} .*{why}", verdict)
    assert (done.returncode, "waiting in nccl:" in done.stderr) == (1, True)


def test_no_false_alarm():
    done = run(FAULT="slow")
    assert (done.returncode, re.findall("Stall|Straggler|watchdog", done.stderr)) == (0, [])


def test_a_straggler_is_named_once():
    done = run(FAULT="straggler")
    assert (done.returncode, done.stderr.count("Straggler: rank 1")) == (0, 1)
