"""Where a fit stops and how it goes on, in one process with a stand-in for scontrol.

tests/launches/test_requeue.py does the same with real Slurm, for fewer kinds of script.
"""

import csv
import json
import os
import signal
import sys
import threading
from importlib import import_module
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import EarlyStopping, GradientAccumulationScheduler, LambdaCallback
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins import AsyncCheckpointIO, TorchCheckpointIO
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import lightning_envs
from lightning_envs import LaunchError
from lightning_envs.integration import fit
from tests.conftest import forget_everything
from tests.resumes.attempts import QUIET, restart
from tests.unit.environs import enter

pytestmark = pytest.mark.filterwarnings("ignore:.*(workers|resuming from a checkpoint|set_vital|LeafSpec).*")


class Entries(list):
    pass


class Model(pl.LightningModule):
    def __init__(self, lr=0.05, signal_at=None, number=signal.SIGUSR1):
        super().__init__()
        self.save_hyperparameters("lr")
        self.signal_at, self.number = signal_at, number
        self.weight = torch.nn.Parameter(torch.zeros(1))
        # Not lists, which a resume would fill with the earlier entries.
        self.seen, self.validated = Entries(), Entries()

    def training_step(self, samples, index):
        self.seen.append((self.current_epoch, self.global_step, samples.tolist()))
        self.log("weight", self.weight.item(), batch_size=1)
        self._signal_if(("train", len(self.seen)))
        return (self.weight - samples.float().mean()).square().sum()

    def validation_step(self, samples, index):
        self._signal_if(("val", self.global_step, index))
        self.log("score", 1.0, batch_size=1)

    def on_validation_epoch_end(self):
        self.validated.append(self.global_step)

    def _signal_if(self, place):
        if place == self.signal_at:
            signal.raise_signal(self.number)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.hparams.lr, momentum=0.5)
        schedulers = [
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"},
            {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0), "monitor": "weight"},
        ]
        return [optimizer], schedulers


class OtherModel(Model):
    pass


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(12))


def requeues():
    return Path("requeues").read_text().splitlines() if Path("requeues").exists() else []


def train(model, *, dataset=range(12), workers=0, ckpt_path=None, seed=0, **said):
    torch.manual_seed(seed)
    shuffle = not isinstance(dataset, IterableDataset)
    loader = StatefulDataLoader(dataset, batch_size=2, shuffle=shuffle, num_workers=workers)
    trainer = pl.Trainer(**{**QUIET, "max_epochs": 3, "num_sanity_val_steps": 0, **said})
    trainer.fit(model, loader, DataLoader(range(3)), ckpt_path=ckpt_path)
    return model


def interrupt(model, **said):
    with pytest.raises(SystemExit) as stop:
        train(model, **said)
    assert stop.value.code
    restart()
    return model


def logged(name):
    lines = [line for path in sorted(Path(name).rglob("metrics.csv")) for line in csv_rows(path)]
    return [(line["step"], line["weight"]) for line in lines if line.get("weight")]


def csv_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


PLACES = {
    "mid-epoch": (("train", 3), {}),
    "later epoch": (("train", 9), {}),
    "last batch": (("train", 6), {}),
    "last batch, no validation": (("train", 6), {"limit_val_batches": 0}),
    "last batch, max_steps": (("train", 12), {"max_steps": 16, "limit_val_batches": 0}),
    "in validation": (("val", 6, 0), {}),
    "last batch of validation": (("val", 12, 2), {}),
    "in validation mid-epoch": (("val", 8, 1), {"val_check_interval": 2}),
    "in the final validation": (("val", 12, 0), {"max_steps": 12}),
    "accumulating": (("train", 7), {"accumulate_grad_batches": 4}),
    "validation while accumulating": (("train", 1), {"accumulate_grad_batches": 3, "val_check_interval": 2}),
    "workers": (("train", 9), {"workers": 2}),
    "workers, last batch": (("train", 6), {"workers": 2, "limit_val_batches": 0}),
    "stream": (("train", 8), {"dataset": Stream()}),
    "stream, second to last batch": (("train", 5), {"dataset": Stream()}),
    "stream, in validation": (("val", 6, 0), {"dataset": Stream()}),
}


@pytest.mark.parametrize(("place", "said"), PLACES.values(), ids=PLACES)
def test_two_halves_make_the_uninterrupted_run(place, said):
    said = {**said, "log_every_n_steps": 1}
    whole = train(Model(), logger=CSVLogger("whole"), default_root_dir="whole", **said)
    forget_everything()
    enter({"SLURM_JOB_ID": "78"})
    first = interrupt(Model(signal_at=place), logger=CSVLogger("halves"), **said)
    second = train(Model(), logger=CSVLogger("halves"), **said)
    assert first.seen + second.seen == whole.seen
    assert first.validated + second.validated == whole.validated
    assert logged("halves") == logged("whole") != []
    assert second.weight.item() == whole.weight.item()
    assert requeues() == ["requeue 78"]


def test_a_scheduled_accumulation_holds():
    first = interrupt(Model(signal_at=("train", 2)), callbacks=[GradientAccumulationScheduler({0: 2})])
    second = train(Model(), callbacks=[GradientAccumulationScheduler({0: 2})])
    assert [step for _, step, _ in first.seen + second.seen] == sorted([*range(9)] * 2)


def test_an_array_task_requeues_itself_alone():
    enter({"SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": "3"})
    interrupt(Model(signal_at=("train", 3)))
    assert requeues() == ["requeue 70_3"]


def test_sigterm_saves_and_never_requeues():
    model = Model(signal_at=("train", 3), number=signal.SIGTERM)
    with pytest.raises(pl.utilities.exceptions.SIGTERMException) as stop:
        train(model)
    assert (stop.value.code, model.trainer.received_sigterm, requeues()) == (143, True, [])
    restart()
    assert train(Model()).seen[0][1] == 3


def test_a_cancellation_during_the_save_prevents_the_requeue():
    cancel = LambdaCallback(on_save_checkpoint=lambda *_: signal.raise_signal(signal.SIGTERM))
    interrupt(Model(signal_at=("train", 3)), callbacks=[cancel])
    assert requeues() == []


@pytest.mark.parametrize("content", [None, "#!/bin/sh\necho Requested operation is presently disabled >&2; exit 1"])
def test_a_failed_requeue_says_how_to_resume(scontrol, messages, content):
    scontrol.write_text(content) if content else scontrol.unlink()
    interrupt(Model(signal_at=("train", 3)))
    assert "not requeued" in messages[-1]
    assert str(next(Path.cwd().rglob("model.ckpt"))) in messages[-1]
    run_id = messages[-1].partition("LIGHTNING_ENVS_RUN_ID=")[2].split()[0]
    enter({"SLURM_JOB_ID": "99", "LIGHTNING_ENVS_RUN_ID": run_id})
    assert train(Model()).seen[0][1] == 3


def test_another_job_in_the_folder_starts_afresh():
    interrupt(Model(signal_at=("train", 3)))
    enter({"SLURM_JOB_ID": "99"})
    assert train(Model()).seen[0][1] == 0


@pytest.mark.parametrize(
    ("make", "cause"), [(OtherModel, "model class Model"), (lambda: Model(0.1), "hyperparameters")]
)
def test_another_model_is_kept_but_not_loaded(make, cause):
    interrupt(Model(signal_at=("train", 3)))
    (kept,) = Path().rglob("model.ckpt")
    with pytest.warns(UserWarning, match=f"{cause}, so it is kept but not loaded"):
        assert train(make()).seen[0][1] == 0
    assert kept.exists()


@pytest.mark.parametrize(("steps", "start", "winner"), [(2, 3, "this run's checkpoint"), (12, 12, "ckpt_path=")])
def test_the_higher_step_wins(messages, steps, start, winner):
    train(Model(lr=1), max_steps=steps, default_root_dir="earlier").trainer.save_checkpoint("given.ckpt")
    interrupt(Model(signal_at=("train", 3)))
    assert train(Model(), ckpt_path="given.ckpt").seen[0][1] == start
    assert sum(message.startswith(f"Resuming from {winner}") for message in messages) == 1


def test_hpc_checkpoints_count_only_without_one_of_ours():
    earlier = train(Model(lr=1), max_steps=12).trainer
    interrupt(Model(signal_at=("train", 3)))
    earlier.save_checkpoint("hpc_ckpt_1.ckpt")
    assert train(Model()).seen[0][1] == 3
    assert train(Model()).seen[0][1] == 12


def test_several_trainers_resume_each_from_its_own():
    interrupt(Model(signal_at=("train", 3)))
    assert train(Model()).seen[0][1] == 3
    interrupt(Model(signal_at=("train", 8)))
    first, second = train(Model()), train(Model())
    assert (first.seen, second.seen[0][1]) == ([], 8)
    assert first.weight.item() == second.weight.item() != 0


def test_a_signal_in_the_last_step_is_passed_to_the_next_fit():
    def stops_early():
        return {"callbacks": [EarlyStopping("score", patience=1)]}

    signal_at_the_end = LambdaCallback(on_train_end=lambda *_: signal.raise_signal(signal.SIGUSR1))
    assert len(train(Model(), callbacks=[*stops_early()["callbacks"], signal_at_the_end]).seen) == 12
    assert interrupt(Model()).seen == []
    assert (train(Model(), **stops_early()).seen, len(train(Model()).seen)) == ([], 18)


def test_a_run_that_ended_is_not_resumed():
    interrupt(Model(signal_at=("train", 3)))
    train(Model())
    fit._retire((lambda: sys._getframe())(), os.getpid())
    restart()
    assert len(train(Model()).seen) == 18


class Torn(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        Path(path).write_bytes(b"half of a checkp")
        raise SystemExit(137)


def test_the_previous_checkpoint_stays_until_the_new_one_is_whole():
    interrupt(Model(signal_at=("train", 3)))
    interrupt(Model(signal_at=("train", 2)), plugins=[Torn()])
    assert interrupt(Model(signal_at=("train", 4)), plugins=[AsyncCheckpointIO()]).seen[0][1] == 3
    assert [torch.load(path, weights_only=False)["global_step"] for path in Path().rglob("model.ckpt")] == [7]


def test_a_damaged_record_is_named_and_left():
    interrupt(Model(signal_at=("train", 3)))
    (record,) = Path().rglob("latest.json")
    record.write_text(json.dumps({**json.loads(record.read_text()), "save": "../../x"}))
    with pytest.raises(LaunchError, match=f"{record} is damaged"):
        train(Model())
    assert "../../x" in record.read_text()


def test_on_another_file_system(tmp_path):
    root = f"memory://{tmp_path.name}"
    interrupt(Model(signal_at=("train", 3)), default_root_dir=root)
    assert train(Model(), default_root_dir=root).seen[0][1] == 3


def test_a_requeue_that_finds_nothing_says_so(messages):
    restart()
    train(Model())
    assert "training starts from the beginning" in messages[-1]


@pytest.mark.parametrize("number", [signal.SIGUSR2, signal.SIGTERM])
def test_the_users_handler_still_runs(number):
    calls = []
    signal.signal(number, lambda *_: calls.append(1))
    environment = lightning_envs.SlurmNodelistEnvironment(requeue_signal=signal.SIGUSR2)
    assert len(interrupt(Model(signal_at=("train", 3), number=number), plugins=[environment]).seen) == 3
    assert calls == [1]


@pytest.mark.parametrize("switch", ["auto_requeue", "off"])
def test_can_be_turned_off(switch):
    signal.signal(signal.SIGUSR1, lambda *_: None)
    enter({"LIGHTNING_ENVS": "off", "SLURM_NTASKS": "1"} if switch == "off" else {})
    plugins = [lightning_envs.SlurmNodelistEnvironment(auto_requeue=False)] if switch == "auto_requeue" else []
    assert len(train(Model(signal_at=("train", 3)), plugins=plugins).seen) == 18
    assert requeues() == []


def test_stays_out_of_other_threads():
    model = Model()
    thread = threading.Thread(target=train, args=(model,))
    thread.start()
    thread.join(120)
    assert (len(model.seen), signal.getsignal(signal.SIGUSR1)) == (18, signal.SIG_DFL)


def test_in_the_unified_namespace():
    unified = import_module("lightning.pytorch")
    model = import_module("lightning.pytorch.demos.boring_classes").BoringModel
    send = unified.callbacks.LambdaCallback(on_train_batch_end=lambda *_: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(SystemExit):
        unified.Trainer(max_steps=5, callbacks=[send], **QUIET).fit(model())
    restart()
    steps = []
    note = unified.callbacks.LambdaCallback(on_train_batch_start=lambda trainer, *_: steps.append(trainer.global_step))
    unified.Trainer(max_steps=5, callbacks=[note], **QUIET).fit(model())
    assert steps == [1, 2, 3, 4]
