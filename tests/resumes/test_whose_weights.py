"""A job loads only its own weights, loses none of them, and is not requeued for ever."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import TorchCheckpointIO
from pytorch_lightning.utilities.exceptions import SIGTERMException

import lightning_envs as envs
from lightning_envs.integration.compat import checkpoints
from lightning_envs.resilience.checkpoints import CheckpointDirectory
from tests.cluster.harness import ROOT
from tests.conftest import forget_everything
from tests.resumes.attempts import restart
from tests.resumes.test_stopping import Model, interrupt, requeues, train
from tests.unit.environs import enter

pytestmark = pytest.mark.filterwarnings("ignore:.*(workers|LeafSpec).*")
WARNED = ("train", 3)


def first_step(model):
    return model.seen[0][1]


@pytest.fixture
def start(monkeypatch, scontrol):
    """Begin another job, while squeue lists the jobs in `queue`."""

    def start(job, *arguments, queue="", **variables):
        forget_everything()
        (squeue := scontrol.with_name("squeue")).write_text(f"#!/bin/sh\necho '{queue}'\n")
        squeue.chmod(0o755)
        array, _, task = job.partition("_")
        names = {"SLURM_JOB_ID": array + task, "SLURM_RESTART_COUNT": "0", "SLURM_ARRAY_JOB_ID": array if task else ""}
        enter({**names, "SLURM_ARRAY_TASK_ID": task, "LIGHTNING_ENVS_RUN_ID": "exp", **variables})
        monkeypatch.setattr(sys, "orig_argv", ["python", "train.py", *arguments])

    return start


@pytest.mark.parametrize(
    ("first", "second", "queue", "run"),
    [
        (["70_1", "1"], ["70_2", "2"], "", "exp-70_2"),
        (["70_1", "1"], ["80_2", "2"], "", "exp-80_2"),
        (["70_1"], ["70_2"], "", "exp"),
        (["70_1"], ["70_2"], "70_1 PENDING", "exp"),
        (["70_1"], ["70_2"], "70_1 RUNNING", "exp-70_2"),
        (["70"], ["71"], "70 RUNNING", "exp-71"),
        (["70"], ["71"], "70 COMPLETING", "exp"),
        (["70"], ["71", "--other"], "70 PENDING", "exp-71"),
        (["70_1", "--epochs=3"], ["80_1", "--epochs=9"], "", "exp"),
    ],
)
def test_who_shares_a_named_run(start, first, second, queue, run):
    start(*first)
    interrupt(Model(signal_at=WARNED))
    start(*second, queue=queue)
    assert (first_step(train(Model())), envs.run_id()) == (3 if run == "exp" else 0, run)


def test_an_array_that_is_submitted_again_finds_each_tasks_run(start):
    ids = []
    for array in (70, 80):
        for task in (1, 2) if array == 70 else (2, 1):
            start(f"{array}_{task}", str(task))
            ids.append(envs.run_id())
    assert ids == ["exp", "exp-70_2", "exp-70_2", "exp"]


def test_a_requeued_job_does_not_join_the_one_that_took_over(start):
    for job in ("70", "71"):
        start(job)
        envs.run_id()
    start("70", queue="71 RUNNING", SLURM_RESTART_COUNT="1")
    with pytest.raises(envs.LaunchError, match="Job 71 took over the run exp"):
        envs.run_id()


@pytest.mark.parametrize("asks_first", [False, True], ids=["seeds first", "asks for the id first"])
def test_array_tasks_that_differ_in_their_seed(start, asks_first):
    def task(number, **said):
        start(f"70_{number}")
        torch.seed()
        if asks_first:
            envs.run_id()
        return train(Model(**said), seed=number)

    with pytest.raises(SystemExit):
        task(1, signal_at=WARNED)
    assert first_step(task(2)) == 0
    assert first_step(task(1)) == 3


def test_a_new_job_with_other_arguments_resumes_and_says_what_differs(start, messages):
    start("70", "--epochs=3", "--token", "s3cret-word")
    interrupt(Model(signal_at=WARNED))
    start("71", "--epochs=9", "--token", "s3cret-word")
    assert first_step(train(Model())) == 3
    assert any("has '--epochs=9' for '--epochs=3'" in message for message in messages)
    assert not any(b"s3cret" in path.read_bytes() for path in Path().rglob("*.json"))


@pytest.mark.parametrize(
    ("then", "now", "is_said"), [("ReLU", "Tanh", True), ("ReLU", "ReLU", False), ("at/170001", "at/170002", False)]
)
def test_a_hyperparameter_with_another_text_is_named_but_not_shown(start, messages, then, now, is_said):
    first, second = Model(signal_at=WARNED), Model()
    first.hparams.net, second.hparams.net = {"act": then}, {"act": now}
    start("70")
    interrupt(first)
    start("71")
    assert first_step(train(second)) == 3
    said = ["This start differs from the one that saved it: text hyperparameter net.act has changed."]
    assert [each for each in messages if "differs" in each] == said * is_said
    assert {then in path.read_text() for path in Path().rglob("latest.json")} == {False}


def test_launches_of_one_job_that_name_one_run_keep_their_weights_apart(start):
    start("70", "a")
    train(Model())
    start("70", "b")
    interrupt(Model(signal_at=WARNED))
    start("70", "a", SLURM_RESTART_COUNT="1")
    assert first_step(train(Model())) == 0
    start("70", "b", SLURM_RESTART_COUNT="1")
    assert first_step(train(Model())) == 3


class Drawn(Model):
    """Nothing of this is among its hyperparameters."""

    def __init__(self, rate=0.1, width=1, **said):
        super().__init__(**said)
        self.rate, self.extra = rate, torch.nn.Parameter(torch.zeros(width))
        del self.hparams["lr"]

    def configure_optimizers(self):
        return torch.optim.SGD([{"params": self.parameters(), "lr": self.rate}], lr=1)


@pytest.mark.parametrize(
    ("other", "cause"), [({"rate": 0.2}, "optimizer 0.0.lr is 0.2, and was 0.1"), ({"width": 2}, r"extra is \[2\]")]
)
def test_another_trial_of_the_same_class_is_kept_but_not_loaded(other, cause):
    interrupt(Drawn(signal_at=WARNED))
    with pytest.warns(UserWarning, match=f"another trial, so it is kept but not loaded.*{cause}"):
        second = interrupt(Drawn(signal_at=("train", 5), **other))
    assert (first_step(second), first_step(train(Drawn()))) == (0, 3)


@pytest.mark.parametrize("older_attempts", [1, 2])
def test_a_job_id_that_is_used_again(start, older_attempts):
    unnamed = {"LIGHTNING_ENVS_RUN_ID": ""}
    start("70", **unnamed)
    for _ in range(older_attempts):
        interrupt(Model(signal_at=("train", 5)))
    start("70", queue=int(time.time()) + 1, **unnamed)
    assert first_step(interrupt(Model(signal_at=WARNED))) == 0
    assert first_step(train(Model())) == 3


@pytest.fixture
def launch():
    def launch(source, attempt=0, **variables):
        environ = {**os.environ, "SLURM_RESTART_COUNT": str(attempt), **variables}
        return subprocess.run([sys.executable, "-c", source], env=environ, capture_output=True, text=True, timeout=180)

    return launch


CELL = "import os, lightning_envs as e; print(e.run_id(), flush=True); os.path.exists('stop') and os._exit(1)"


@pytest.mark.parametrize("stamps", ["aaaa", "abcd"], ids=["steady", "a variable changes at each start"])
@pytest.mark.parametrize("between_cells", [False, True])
def test_a_grid_that_skips_its_finished_cells(launch, stamps, between_cells):
    cells, ids = [("1", "1"), ("1", "2"), ("2", "1"), ("2", "2")], []

    def run(number, attempt):
        return launch(CELL, attempt, SEED=cells[number][0], SCALE=cells[number][1], STAMP=stamps[attempt]).stdout

    ids.append(run(0, 0))
    for number in (1, 2, 3):
        if not between_cells:
            Path("stop").touch()
            interrupted = run(number, number - 1)
            Path("stop").unlink()
        ids.append(run(number, number))
        assert between_cells or ids[-1] == interrupted
    assert len(set(ids)) == 4


SCRIPT = """
import os, signal, sys
from tests.resumes.test_stopping import Model, train
first = os.environ["SLURM_RESTART_COUNT"] == "0"
print(len(train(Model(signal_at=("train", 3) if first else None, number=signal.SIGTERM)).seen))
"""


@pytest.mark.parametrize(
    ("end", "steps"),
    [("sys.exit(3)", "0"), pytest.param("raise SystemExit(3)", "0", marks=pytest.mark.slow), ("pass", "18")],
)
def test_only_a_script_that_ran_to_its_end_gives_up_its_checkpoints(launch, end, steps):
    *_, last = (launch(SCRIPT + end, attempt, PYTHONPATH=str(ROOT)) for attempt in range(3))
    assert last.stdout.split() == [steps], last.stderr


def test_a_root_that_is_new_at_each_start():
    interrupt(Model(signal_at=WARNED), default_root_dir="out/2026-12-21/09-00-00")
    assert first_step(train(Model(), default_root_dir="out/2026-12-22/09-30-12")) == 3
    interrupt(Model(signal_at=("train", 5)), default_root_dir="out/2026-12-22/09-30-12")
    first, second = (train(Model(), default_root_dir="out/2026-12-23/10-00-00") for _ in range(2))
    assert (first.seen, first_step(second)) == ([], 5)


def test_an_unfinished_trial_in_a_root_of_its_own_is_not_taken_for_another():
    interrupt(Model(signal_at=WARNED), default_root_dir="fold-1/1700000000")
    assert first_step(train(Model(), default_root_dir="fold-2/1700000900")) == 0


@pytest.mark.parametrize(("job", "attempt"), [("70", "2"), ("71", "0")], ids=["skipped", "run again by the next job"])
def test_a_named_runs_other_launch_does_not_take_its_weights(start, job, attempt):
    start("70", "b")
    interrupt(Model(signal_at=WARNED))
    if job == "71":
        start("70", "a")
        train(Model())
    else:
        train(Model())
    start(job, "a", SLURM_RESTART_COUNT=attempt)
    assert first_step(train(Model())) == 0


@pytest.mark.slow
def test_a_cell_that_ended_with_sys_exit_is_not_taken_for_the_next(launch):
    *_, last = (launch(SCRIPT + "sys.exit(0)", n, PYTHONPATH=str(ROOT), CELL=str(n // 2)) for n in range(3))
    assert last.stdout.split() == ["18"], last.stderr


class Replacing(Model):
    def on_load_checkpoint(self, checkpoint):
        self.weight = torch.nn.Parameter(torch.empty_like(checkpoint["state_dict"]["weight"]))


def test_a_parameter_that_the_load_replaces_is_still_trained():
    interrupt(Replacing(signal_at=WARNED))
    assert train(Replacing()).weight.item() == train(Model()).weight.item()


@pytest.mark.filterwarnings("ignore:(The checkpoint|Checkpoint directory)")
def test_a_job_that_gets_further_by_its_own_checkpoints_is_requeued():
    for stamp in range(5):
        saving = pl.callbacks.ModelCheckpoint("own", "last", enable_version_counter=False)
        said = {"callbacks": [saving], "enable_checkpointing": True, "max_epochs": 20}
        interrupt(Model(lr=stamp / 100, signal_at=("train", 9)), ckpt_path="own/last.ckpt" if stamp else None, **said)
    assert len(requeues()) == 5


def test_a_finished_trial_in_another_root_is_not_taken_for_the_next():
    interrupt(Model(signal_at=WARNED), default_root_dir="trial/1700000000")
    train(Model(), default_root_dir="trial/1700000000")
    restart()
    assert first_step(train(Model(), default_root_dir="trial/1700000900")) == 0


@pytest.mark.filterwarnings("ignore:The checkpoint")
def test_three_attempts_that_get_no_further_end_the_requeues(messages):
    for stamp in range(1, 5):
        interrupt(Model(lr=stamp / 100, signal_at=WARNED))
    assert len(requeues()) == 3
    assert "3 attempts in a row got no further" in messages[-1]
    assert "hyperparameter lr is 0.04, and was 0.03" in messages[-1]


def test_attempts_that_get_further_are_requeued_without_end():
    for _ in range(6):
        interrupt(Model(signal_at=("train", 1)))
    assert len(requeues()) == 6


class Full(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("failing", ["checkpoint", "own state", "record"])
def test_a_full_disk_does_not_fail_a_fit_that_has_finished(monkeypatch, messages, failing):
    interrupt(Model(signal_at=WARNED))
    if failing != "checkpoint":
        monkeypatch.setattr(
            CheckpointDirectory, "save_part" if failing == "own state" else "_write", Full.save_checkpoint
        )
    assert len(train(Model(), plugins=[Full()] * (failing == "checkpoint")).seen) == 15
    assert "could not be saved" in messages[-1]
    assert len(list(Path().rglob("step-*"))) == 1


@pytest.mark.parametrize(("number", "error"), [(signal.SIGUSR1, envs.LaunchError), (signal.SIGTERM, SIGTERMException)])
def test_a_stop_on_a_full_disk(number, error):
    with pytest.raises(error):
        train(Model(signal_at=WARNED, number=number), plugins=[Full()])
    assert requeues() == []


def test_the_sigterm_that_answers_a_requeue_raises_lightnings_exception(scontrol):
    scontrol.write_text(f"#!/bin/sh\nkill -TERM {os.getpid()}\n")
    with pytest.raises(SIGTERMException) as stop:
        train(Model(signal_at=WARNED))
    assert stop.value.code == 128 + signal.SIGUSR1


@pytest.mark.parametrize("place", [("val", 6, 1), ("train", 18), ("val", 18, 2)])
def test_a_script_that_catches_sigterm_can_go_on(place):
    with pytest.raises(SIGTERMException):
        train(Model(signal_at=place, number=signal.SIGTERM))
    assert len(train(Model()).seen) == 18


def test_sigterm_in_an_inner_trainer_still_saves_the_outer():
    inner = pl.callbacks.LambdaCallback(
        on_train_epoch_end=lambda *_: train(Model(signal_at=WARNED, number=signal.SIGTERM))
    )
    with pytest.raises(SIGTERMException):
        train(Model(), callbacks=[inner])
    restart()
    assert first_step(train(Model())) == 6


class Marking:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.skipif(torch.__version__ < "2.6" or pl.__version__ < "2.6", reason="older releases load anything")
def test_the_scripts_checkpoint_is_not_loaded_more_freely_than_lightning_would():
    interrupt(Model(signal_at=WARNED))
    torch.save({"global_step": 1, "object": Marking()}, "given.ckpt")
    assert first_step(train(Model(), ckpt_path="given.ckpt")) == 3
    assert not Path("unpickled").exists()


def test_the_step_of_deepspeeds_folder():
    Path("given/checkpoint").mkdir(parents=True)
    Path("given/latest").write_text("checkpoint")
    torch.save({"global_step": 7}, "given/checkpoint/mp_rank_00_model_states.pt")
    strategy = type("DeepSpeedStrategy", (), {"checkpoint_io": TorchCheckpointIO()})()
    assert checkpoints.global_step_of(SimpleNamespace(strategy=strategy), "given", {}) == 7
