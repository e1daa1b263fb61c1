"""`share`, the run id and the helpers, as far as one process shows them."""

import json
import multiprocessing
import os
import re
import sys
import threading
import warnings
from pathlib import Path

import pytest
import pytorch_lightning as pl
from torch.utils.data import DataLoader, IterableDataset

import lightning_envs as envs
from lightning_envs import LaunchError, LaunchTimeout
from tests.conftest import forget_everything
from tests.unit.environs import batch, enter, preset, srun, torchrun


def never():
    raise AssertionError("make was called again")


def test_make_runs_once_for_a_name():
    assert envs.share("a", lambda: {"x": (1, None)}) == envs.share("a", never) == {"x": [1, None]}
    assert envs.share("b", lambda: None) is envs.share("b", never) is None


def test_with_no_launcher_makes_own_error_is_raised():
    with pytest.raises(ZeroDivisionError):
        envs.share("a", lambda: 1 / 0)


@pytest.mark.parametrize(
    ("value", "message"),
    [(Path("a"), "not JSON"), (float("nan"), "not JSON"), ([{1: 2}], "key 1 is not text"), ("x" * 2**20, "1 MiB")],
    ids=["path", "nan", "key", "size"],
)
def test_bad_values(value, message):
    with pytest.raises(LaunchError, match=message):
        envs.share("a", lambda: value)


@pytest.mark.parametrize("bad", [{"name": ""}, {"name": 3}, {"scope": "world"}, {"make": "id"}, {"timeout": -1}])
def test_bad_arguments(bad):
    with pytest.raises(LaunchError):
        envs.share(**{"name": "a", "make": never, **bad})


def requeued(**variables):
    forget_everything()
    enter({name: str(value) for name, value in variables.items()})


def test_a_value_is_fresh_after_a_requeue_unless_it_is_kept(tmp_path):
    enter(batch())
    name = "../../\0 $(name)"
    assert (envs.share("fresh", lambda: 1), envs.share(name, lambda: "é\udcff", keep_in="state")) == (1, "é\udcff")
    requeued(SLURM_RESTART_COUNT=1)
    assert (envs.share("fresh", lambda: 2), envs.share(name, never, keep_in="state")) == (2, "é\udcff")
    assert [path.parent for path in tmp_path.rglob("value-*")] == [envs.run_dir("state")]
    requeued(SLURM_JOB_ID=78)
    assert envs.share(name, lambda: 3, keep_in="state") == 3


def test_the_stored_format_1_still_opens():
    enter({"LIGHTNING_ENVS_RUN_ID": "mine"})
    (envs.run_dir("state") / "value-61e3066462dacd3e.json").write_text(
        '{"format": 1, "name": "mlflow", "value": "abc"}'
    )
    assert envs.share("mlflow", never, keep_in="state") == "abc"


@pytest.mark.parametrize("content", ["", '{"format": 1, "val', '{"format": 1}', "[]", '{"format": 2, "value": 1}'])
def test_a_damaged_file_is_named_and_left(content):
    enter({"LIGHTNING_ENVS_RUN_ID": "mine"})
    envs.share("a", lambda: 1, keep_in="state")
    (path,) = Path("state").rglob("*.json")
    path.write_text(content)
    forget_everything()
    with pytest.raises(LaunchError, match=str(path)):
        envs.share("a", never, keep_in="state")
    assert path.read_text() == content


def test_a_folder_that_cannot_be_made_fails_before_make():
    Path("state").touch()
    with pytest.raises(LaunchError, match="Cannot create"):
        envs.share("a", never, keep_in="state")


@pytest.fixture
def launch_id(monkeypatch):
    """The run id of one more launch in job 77."""

    def launch(*arguments, step=0, restarts=0, **variables):
        monkeypatch.setattr(sys, "orig_argv", ["python", "-u", "train.py", *arguments])
        for name in ("SEED", "SLURM_ARRAY_JOB_ID"):
            os.environ.pop(name, None)
        requeued(**srun((1,), SLURM_STEP_ID=step, SLURM_RESTART_COUNT=restarts, **variables))
        return envs.run_id()

    return launch


def test_run_ids_differ_between_jobs_tasks_and_steps(launch_id):
    ids = [
        launch_id(),
        launch_id(step=1),
        launch_id("--lr=1", step=2),
        launch_id(SLURM_JOB_ID=78),
        launch_id(SLURM_ARRAY_JOB_ID=70, SLURM_ARRAY_TASK_ID=0),
        launch_id(SLURM_ARRAY_JOB_ID=70, SLURM_ARRAY_TASK_ID=1),
    ]
    assert len(set(ids)) == len(ids)
    assert all(re.fullmatch(r"[\w-]{1,30}", run_id) for run_id in ids)


def test_run_id_survives_a_skipped_step(launch_id):
    launch_id("--lr=1")
    assert launch_id("--lr=2", step=1) == launch_id("--lr=2", step=0, restarts=1)


def test_identical_launches_are_told_apart_by_their_order(launch_id):
    before = [launch_id(step=step) for step in range(3)]
    assert [launch_id(step=step, restarts=1) for step in range(3)] == before


def test_launches_are_told_apart_by_their_variables(launch_id):
    before = [launch_id(step=seed, SEED=seed) for seed in range(2)]
    assert launch_id(restarts=1, SEED=1) == before[1]
    assert launch_id(step=1, restarts=1, SEED=2) not in before
    assert "SEED" not in "".join(path.read_text() for path in Path(".lightning_envs").iterdir())


def test_independent_tasks_have_their_own_ids():
    def of_rank(rank, restarts):
        requeued(**srun(rank=rank, LIGHTNING_ENVS="independent", SLURM_RESTART_COUNT=restarts))
        return envs.run_id()

    first, second = of_rank(0, 0), of_rank(1, 0)
    assert of_rank(1, 1) == second != first
    enter({"LIGHTNING_ENVS_RUN_ID": "sweep"})
    assert (of_rank(0, 0), of_rank(1, 0)) == ("sweep-0", "sweep-1")


def test_without_a_launcher_each_process_is_a_run():
    first = envs.run_id()
    assert envs.run_dir("runs") == Path.cwd() / "runs" / first
    forget_everything()
    assert envs.run_id() != first


@pytest.mark.parametrize("value", ["..", "../x", "a/b", "-rf", "a b", "x" * 101])
def test_a_run_id_never_escapes_its_folder(value):
    enter({"LIGHTNING_ENVS_RUN_ID": value})
    with pytest.raises(LaunchError, match="LIGHTNING_ENVS_RUN_ID="):
        envs.run_dir("runs")


def test_the_recipe_cannot_share_before_its_size_is_known():
    enter({"NODE_RANK": "1", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"})
    with pytest.raises(LaunchError, match="NODE_RANK is set"):
        envs.share("a", never)


def as_worker(folder, local_rank, attempt=0):
    error_file = f"{folder}/run_x/attempt_{attempt}/{local_rank}/error.json"
    Path(error_file).parent.mkdir(parents=True, exist_ok=True)
    enter(torchrun(2 + local_rank, local_rank=0, TORCHELASTIC_ERROR_FILE=error_file))
    return envs.TorchElasticAnchorEnvironment()


def test_only_local_rank_0_creates_the_anchor_and_only_for_its_attempt(tmp_path):
    as_worker(tmp_path, 1).create_anchor("from the wrong rank")
    with pytest.raises(LaunchTimeout, match="anchor 'run'"):
        as_worker(tmp_path, 0).read_anchor(timeout=0.01)
    as_worker(tmp_path, 0).create_anchor("", name="../run")
    assert as_worker(tmp_path, 1).read_anchor("../run") == ""
    assert [path.parent.name for path in tmp_path.rglob("anchor-*")] == ["attempt_0"]
    with pytest.raises(LaunchTimeout):
        as_worker(tmp_path, 1, attempt=1).read_anchor("../run", timeout=0)


def test_a_reader_never_sees_part_of_an_anchor(tmp_path):
    environment = as_worker(tmp_path, 0)
    environment.create_anchor("0" * 50_000)
    writer = threading.Thread(target=lambda: [environment.create_anchor(str(i % 10) * 50_000) for i in range(300)])
    writer.start()
    lengths = {len(environment.read_anchor(timeout=0)) for _ in range(600)}
    writer.join()
    assert lengths == {50_000}


def test_without_a_log_folder_an_older_workers_anchor_is_stale(tmp_path, monkeypatch):
    """A change of membership restarts the workers without raising the restart count."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    enter(torchrun(2, local_rank=0, TORCHELASTIC_ERROR_FILE="", TORCHELASTIC_RESTART_COUNT=0))
    environment = envs.TorchElasticAnchorEnvironment()
    environment.create_anchor("old")
    assert environment.read_anchor() == "old"
    (path,) = tmp_path.rglob("anchor-*")
    path.write_text(json.dumps({**json.loads(path.read_text()), "started": 0.01, "written": 0.02}))
    with pytest.raises(LaunchTimeout):
        environment.read_anchor(timeout=0)


def test_the_anchor_away_from_torchrun():
    environment = envs.TorchElasticAnchorEnvironment()
    environment.create_anchor([1])
    assert environment.read_anchor() == [1]
    enter(srun())
    with pytest.raises(LaunchError, match="share"):
        environment.read_anchor()


@pytest.mark.parametrize(
    ("environ", "pair"),
    [
        ({}, (0, 1)),
        ({"LOCAL_RANK": "1"}, (0, 1)),
        ({"RANK": "5", "WORLD_SIZE": "8"}, (5, 8)),
        (srun(rank=3, RANK=0, WORLD_SIZE=4), (3, 4)),
        (torchrun(), (3, 4)),
        ({"NODE_RANK": "0", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}, (1, 2)),
    ],
)
def test_rank_and_world_size(environ, pair):
    enter(environ)
    assert envs.rank_and_world_size() == envs.shard() == pair


def test_a_live_group_outweighs_the_variables():
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    enter(preset(5, 8))
    assert envs.rank_and_world_size() == (0, 1)


class Places(IterableDataset):
    def __iter__(self):
        yield envs.worker_id_and_count(), envs.shard()


def test_the_dataloaders_worker_outweighs_the_variables():
    enter({"RANK": "1", "WORLD_SIZE": "3", "NUM_WORKERS": "8"})
    assert envs.worker_id_and_count() == (0, 1)
    enter({"WORKER": "7"})
    assert envs.worker_id_and_count() == (7, 8)
    loader = DataLoader(Places(), batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert list(loader) == [[[0, 2], [1, 6]], [[1, 2], [4, 6]]]


def test_warns_if_a_trainer_changes_the_size():
    enter({"RANK": "1", "WORLD_SIZE": "2"})
    envs.shard()
    del os.environ["RANK"]
    with pytest.warns(UserWarning, match="rank 1 of 2, but the Trainer makes it rank 0 of 1"):
        pl.Trainer()


@pytest.mark.parametrize(("chosen", "warns"), [(None, False), ("spawn", False), ("fork", True)])
def test_use_spawn(chosen, warns):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(chosen, force=True)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            envs.use_spawn()
        assert (multiprocessing.get_start_method(), bool(caught)) == ("spawn", warns)
    finally:
        multiprocessing.set_start_method(before, force=True)
