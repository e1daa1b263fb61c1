"""The example of docs/adding-a-launcher.md, installed with pip, with three ranks on two hosts."""

import json

import pytest

from tests.cluster.harness import TESTS
from tests.launches.cases import Case, fault
from tests.launches.test_failures import by_hand
from tests.launches.test_sharing import SHARE, distinct, results
from tests.plugins import install_the_guides_example

PLACES = [("gpu09", 0, 0), ("gpu08", 1, 0), ("gpu09", 2, 1)]
LINE = by_hand(
    *((host, f"ACME_RANK={rank} ACME_LOCAL_RANK={local_rank}") for host, rank, local_rank in PLACES),
    address="ACME_SIZE=3 ACME_HEAD=gpu09 ACME_JOB=41",
)


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return {"PYTHONPATH": f"{install_the_guides_example(tmp_path_factory.mktemp('acme'))}:{TESTS / 'scripts'}"}


def test_a_bare_trainer_trains_as_one_job(cluster, env):
    assert fault(Case(LINE, size=3, env=env), cluster) is None


def test_share_and_the_run_id(cluster, env):
    reports = results(cluster.run(LINE, SHARE, env=env).succeeded())
    assert (len(reports), *(distinct(reports, field) for field in ("value", "run", "node"))) == (3, 1, 1, 2)


def test_doctor(cluster, env):
    script = "from lightning_envs.__main__ import main; raise SystemExit(main(['doctor', '--json']))"
    report = json.loads(cluster.run(LINE, script, env=env).succeeded().stdout)
    assert (report["launcher"], report["num_nodes"], report["address"]) == ("acme", 2, "gpu09")
    assert [(rank["host"], rank["rank"], rank["local_rank"]) for rank in report["ranks"]] == PLACES
