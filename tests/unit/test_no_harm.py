"""What works in stock Lightning works with us."""

import multiprocessing
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel
from torch.utils.data import DataLoader, Dataset, IterableDataset

import lightning_envs as envs
from tests.resumes.attempts import QUIET
from tests.unit.environs import BAGUA, batch, enter, preset, srun, without

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*(LeafSpec|fork)")

STRAYS = [
    {"RANK": "0"},
    {"RANK": "3"},
    {"RANK": "-1", "LOCAL_RANK": "-1"},
    {"RANK": "-1", "WORLD_SIZE": "-1"},
    {"RANK": "0", "WORLD_SIZE": "0"},
    {"RANK": "1", "WORLD_SIZE": "1"},
    {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "-1"},
    {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "8", "LOCAL_RANK": "2"},
    {"RANK": "0", "WORLD_SIZE": "auto"},
    {"RANK": "0", "MASTER_ADDR": "localhost", "MASTER_PORT": "29500"},
    preset(-1),
    preset(0, 1, MASTER_ADDR="tcp://localhost:1", MASTER_PORT="auto"),
    {"NODE_RANK": "-1"},
    {"NODE_RANK": "first", "MASTER_ADDR": "localhost"},
    {"NODE_RANK": "0", "LOCAL_RANK": "-1"},
    {"TORCHELASTIC_RUN_ID": "none"},
    {"TORCHELASTIC_RUN_ID": "none", "RANK": "0", "WORLD_SIZE": "1"},
    {"OMPI_COMM_WORLD_RANK": "0"},
    {"OMPI_COMM_WORLD_SIZE": "1"},
    {"PMI_RANK": "0", "MPI_LOCALRANKID": "0"},
    {**BAGUA, "LOCAL_RANK": "0"},
    {"SLURM_JOB_ID": "local", "SLURM_JOB_NODELIST": "localhost"},
    {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "none"},
    {"SLURM_JOB_ID": "7", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "-1"},
    without(srun((1,), MASTER_PORT="auto", MASTER_ADDR="gpu[08-09]"), "SLURM_SUBMIT_DIR"),
    without(srun((1,)), "SLURM_STEP_NODELIST", "SLURM_SUBMIT_DIR"),
]


@pytest.mark.parametrize("environ", STRAYS, ids=lambda environ: " ".join(map("=".join, environ.items()))[-60:])
def test_a_variable_that_the_run_never_uses_cannot_stop_it(environ):
    enter(environ)
    trainer = pl.Trainer(max_steps=1, **QUIET)
    trainer.fit(BoringModel())
    assert (trainer.global_step, envs.current().world_size, envs.share("a", lambda: 1)) == (1, 1, 1)


def test_a_trainer_that_asks_for_one_device_runs_in_a_broken_launch():
    enter(preset(rank=2))
    with pytest.warns(UserWarning, match="runs alone on one device.*RANK='2'"):
        assert pl.Trainer(devices=1).world_size == 1
    with pytest.raises(envs.LaunchError, match="RANK='2'"):
        pl.Trainer()


class Echo(BoringModel):
    def predict_step(self, batch):
        return batch


class Sharded(IterableDataset):
    def __iter__(self):
        index, count = envs.shard()
        return iter(range(index, 6, count))


@pytest.mark.parametrize("dataset", [range(6), Sharded()], ids=["map", "stream"])
def test_a_bare_trainer_predicts_everything_and_needs_no_other_rank(dataset):
    enter(srun((2,), rank=1))
    trainer = pl.Trainer(**QUIET)
    assert [batch.item() for batch in trainer.predict(Echo(), DataLoader(dataset))] == list(range(6))
    assert (trainer.global_rank, trainer.world_size, type(trainer.lightning_module)) == (1, 2, Echo)


@pytest.mark.parametrize(
    ("visible", "said", "is_sharded"),
    [(0, {"devices": 2}, True), (0, {"strategy": "ddp"}, True), (2, {}, True), (0, {}, False), (4, {}, False)],
)
def test_predictions_are_sharded_where_stock_lightning_shards_them(mock_gpus, visible, said, is_sharded):
    mock_gpus(visible)
    enter(srun((2,)))
    assert pl.Trainer(**said).strategy._lightning_envs.plan.differs_from_stock != is_sharded


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_a_trainer_that_was_left_alone_reads_all_shards(context):
    enter(srun((2,), rank=1))
    loader = DataLoader(Sharded(), num_workers=int(bool(context)), multiprocessing_context=context)
    assert [batch.item() for batch in pl.Trainer(devices=1, **QUIET).predict(Echo(), loader)] == list(range(6))
    assert envs.shard() == (1, 2)


def test_a_bare_trainer_inside_another_stays_alone():
    enter(srun((2,)))
    sizes = []
    probe = pl.callbacks.LambdaCallback(on_train_end=lambda *_: sizes.append(pl.Trainer().world_size))
    pl.Trainer(devices=1, max_steps=1, callbacks=[probe], **QUIET).fit(BoringModel())
    assert (sizes, pl.Trainer().world_size) == ([1], 2)


class Starting(Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        for number in (signal.SIGTERM, signal.SIGUSR1):
            os.kill(os.getpid(), number)
        status = subprocess.run(["cat", "/proc/self/status"], capture_output=True, text=True).stdout
        if not (child := os.fork()):
            time.sleep(30)
            os._exit(0)
        time.sleep(0.1)
        os.kill(child, signal.SIGTERM)
        return blocked_or_ignored(status), os.waitpid(child, 0)[1]


def blocked_or_ignored(status=None):
    lines = (status or Path("/proc/self/status").read_text()).splitlines()
    masks = [int(line.split()[1], 16) for line in lines if line.startswith(("SigBlk", "SigIgn"))]
    return any(mask >> (number - 1) & 1 for mask in masks for number in (signal.SIGTERM, signal.SIGUSR1))


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs /proc")
@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
def test_workers_outlive_the_signals_and_pass_nothing_on(context):
    enter(batch())
    pl.Trainer()
    loader = DataLoader(Starting(), None, num_workers=1, multiprocessing_context=context)
    assert list(loader) == [[False, signal.SIGTERM]] * 2
    if context == "forkserver":
        with multiprocessing.get_context(context).Pool(1) as pool:
            assert not pool.apply(blocked_or_ignored)


def test_a_program_with_busy_workers_still_ends(python):
    enter(batch())
    source = """
import time, pytorch_lightning as pl, torch
pl.Trainer()
def collate(samples):
    time.sleep(600 * samples[0])
left = iter(torch.utils.data.DataLoader(range(3), num_workers=1, collate_fn=collate, multiprocessing_context="fork"))
next(left)
"""
    assert "killed" not in python(source).stderr


@pytest.mark.parametrize("first", ["omegaconf, torch", "torch, omegaconf"])
def test_the_run_id_resolver_needs_no_edit_and_yields_to_the_scripts(python, first):
    pytest.importorskip("omegaconf")
    enter({"LIGHTNING_ENVS_RUN_ID": "exp"})
    source = f"""
import {first}
config = omegaconf.OmegaConf.create({{"folder": "outputs/${{run_id:}}"}})
print(config.folder)
omegaconf.OmegaConf.register_new_resolver("run_id", lambda: "own")
print(config.folder)
"""
    assert python(source).stdout.split() == ["outputs/exp", "outputs/own"]
