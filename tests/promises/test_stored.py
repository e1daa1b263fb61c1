"""What a release stored opens in every later one. The files in stored/ are never edited or written again."""

import json
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import lightning_envs
from tests.unit.environs import batch, enter, srun

STORED = Path(__file__).parent / "stored"


def launch(folder, python=sys.executable, **variables):
    shutil.copy(STORED / "job.py", folder)
    environ = batch(SLURM_SUBMIT_DIR=".", **variables)
    return subprocess.run([python, "job.py"], cwd=folder, env=environ, capture_output=True, text=True, timeout=180)


def write(folder, python):
    for seed in (1, 2):
        assert launch(folder, python, SEED=seed).returncode == 143
    for name in ("job.py", ".lightning_envs/.gitignore"):
        Path(folder, name).unlink()


def go_on(folder, **variables):
    done = launch(folder, SLURM_RESTART_COUNT=1, **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_a_job_stopped_under_0_1_0_goes_on(tmp_path):
    """The second launch comes first, so only the launch index can tell which it is."""
    folder = shutil.copytree(STORED / "0.1.0", tmp_path / "job")
    stateful, plain = go_on(folder, SEED=2), go_on(folder, SEED=1)
    assert (plain["run"], stateful["run"]) == ("77-0b2fffb1", "77-0b2fffb1-2")
    assert [plain["kept"], stateful["kept"]] == [{"seed": seed, "first_start": True} for seed in (1, 2)]
    assert [step for step, *_ in plain["seen"]] == [9, 10, 11]
    unbroken = go_on(tmp_path, SEED=2)
    assert (stateful["seen"], stateful["weight"]) == (unbroken["seen"][9:], unbroken["weight"])


def test_objects_pickled_under_0_1_0_load():
    """A model's saved arguments may hold its Trainer's plugins, and the list of callbacks that Lightning added to."""
    environment, callback = pickle.loads((STORED / "0.1.0/objects.pickle").read_bytes())
    assert type(environment) is lightning_envs.SlurmNodelistEnvironment
    assert (environment.auto_requeue, environment.requeue_signal) == (False, signal.SIGHUP)
    assert callback.state_key == "Preemption"


RUN_IDS = [
    ([], batch(), "77-1d6d62ab"),
    (["--lr=1", "--local-rank=0"], srun((1,), SLURM_CLUSTER_NAME="mini"), "77-9cdde887"),
    ([], batch(SLURM_ARRAY_JOB_ID=70, SLURM_ARRAY_TASK_ID=3), "70_3-1d6d62ab"),
    ([], srun(rank=3, LIGHTNING_ENVS="independent"), "77-be4daea3"),
    ([], srun(rank=3, LIGHTNING_ENVS="independent", LIGHTNING_ENVS_RUN_ID="sweep"), "sweep-3"),
]


@pytest.mark.parametrize(("arguments", "environ", "run_id"), RUN_IDS, ids=[row[2] for row in RUN_IDS])
def test_a_launch_gets_the_run_id_that_it_got_under_0_1_0(monkeypatch, arguments, environ, run_id):
    monkeypatch.setattr(sys, "orig_argv", ["python", "-u", "train.py", *arguments])
    enter({**environ, "SLURM_SUBMIT_DIR": "."})
    assert lightning_envs.run_id() == run_id
