"""Particular scripts: what their hooks set, where they log, and what cannot be exact."""

import copy
import datetime
import gc
import logging
import multiprocessing
import os
import random
import sys
import time
import warnings
from collections import namedtuple
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning.cli import LightningCLI
from torch.utils.data import DataLoader, Dataset, IterableDataset, random_split

from lightning_envs.resilience import recorder, torch_internals
from tests.resumes.attempts import QUIET, Clock, in_peace, interrupted

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*LeafSpec")
SETTINGS = {}
LOG = logging.getLogger(__name__)


class Model(pl.LightningModule):
    scale = 1.0

    def __init__(self, started: str = ""):
        super().__init__()
        self.save_hyperparameters()
        self.first, self.second = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)

    def training_step(self, batch, index):
        x = batch.float().reshape(-1, 1) / 10
        loss = (self.second(self.first(x)) - x).square().mean() * self.scale * SETTINGS.get("scale", 1)
        self.log("loss", loss, batch_size=1)
        return loss

    def validation_step(self, batch, index):
        self.log("val", self.first.weight.sum(), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.first.parameters(), lr=0.05, momentum=0.5)

    def train_dataloader(self):
        return DataLoader(range(8), batch_size=2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(range(3))


def fit(clock, *callbacks, model=Model, loader=None, **said):
    torch.manual_seed(0)
    SETTINGS.clear()
    module, options = model(), {**QUIET, "max_epochs": 3, "log_every_n_steps": 1, **said}
    pl.Trainer(callbacks=[*callbacks, clock], **options).fit(module, loader() if loader else None)
    return [each.item() for each in module.parameters()]


def at_batches(*numbers):
    return Clock(numbers, ["on_train_batch_start"])


def flaws(messages):
    return [message for message in messages if "not exact" in message]


def at_epoch_start(act):
    return pl.callbacks.LambdaCallback(on_train_epoch_start=act)


def add_group(trainer, module):
    if trainer.current_epoch == 1:
        trainer.optimizers[0].add_param_group({"params": module.second.parameters(), "lr": 0.01})


def add_forward_hook(trainer, module):
    if trainer.current_epoch == 1:
        module.first.register_forward_hook(lambda _, __, output: output * 2)


def replace_optimizer(trainer, module):
    if trainer.current_epoch == 1:
        trainer.optimizers = [torch.optim.Adam(module.parameters(), lr=0.1)]


ACTS = {
    "a global": lambda trainer, _: SETTINGS.update(scale=2.0 + trainer.current_epoch),
    "an attribute, step by step": lambda _, module: setattr(module, "scale", module.scale * 1.5),
    "the weights": lambda _, module: module.first.weight.data.mul_(torch.rand(())),
    "a frozen layer": lambda trainer, module: trainer.current_epoch == 1 and module.first.bias.requires_grad_(False),
    "a parameter group": add_group,
    "a forward hook": add_forward_hook,
    "the optimizer": replace_optimizer,
}


@pytest.mark.parametrize("owner", ["callback", "module"])
@pytest.mark.parametrize("act", ACTS.values(), ids=ACTS)
def test_what_an_epochs_start_changes(act, owner, messages):
    class Acting(Model):
        def on_train_epoch_start(self):
            act(self.trainer, self)

    def script(clock):
        return fit(clock, at_epoch_start(act)) if owner == "callback" else fit(clock, model=Acting)

    assert interrupted(script, at_batches(6, 8, 10)) == (in_peace(script), 3)
    assert flaws(messages) == []


def test_a_callback_that_acts_outside_acts_once():
    def act(trainer, module):
        module.scale = 1.0 + trainer.current_epoch
        LOG.info("An epoch starts.")
        with open("calls", "a") as calls:
            print(trainer.current_epoch, file=calls)

    def note_the_time(trainer, module):
        module.began = datetime.datetime.now()

    interrupted(lambda clock: fit(clock, at_epoch_start(act), at_epoch_start(note_the_time)), at_batches(4, 6))
    assert Path("ours/calls").read_text().split() == ["0", "1", "2"]


def test_a_time_noted_at_the_epochs_start_is_noted_anew():
    noted = []

    def script(clock):
        start = time.monotonic()
        check = pl.callbacks.LambdaCallback(on_train_batch_end=lambda _, module, *__: noted.append(module.at > start))
        fit(clock, at_epoch_start(lambda _, module: setattr(module, "at", time.monotonic())), check)

    interrupted(script, at_batches(6))
    assert noted == [True] * 12


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start"])
def test_a_hook_that_sets_the_weights_at_the_start_does_not_reset_them(hook):
    def script(clock):
        return fit(clock, pl.callbacks.LambdaCallback(**{hook: lambda _, module: module.first.reset_parameters()}))

    assert interrupted(script, at_batches(6)) == (in_peace(script), 1)


def test_a_second_stage_gets_the_same_random_numbers():
    def script(clock):
        first = fit(clock)
        second = Model()
        pl.Trainer(callbacks=[clock], max_epochs=2, **QUIET).fit(second)
        return first, second.first.weight.item()

    assert interrupted(script, at_batches(6, 15)) == (in_peace(script), 2)


def test_a_short_validation_is_not_cut_off(monkeypatch):
    monkeypatch.setattr("lightning_envs.resilience.guard._SECONDS_TO_END_A_STRETCH", 60)
    clock = Clock([1], ["on_validation_batch_start"])
    assert interrupted(fit, clock)[1] == 1
    assert clock.calls == 9


def test_a_long_validation_is_cut_off():
    clock = Clock([1], ["on_validation_batch_start"])
    assert interrupted(fit, clock) == (in_peace(fit), 1)
    assert clock.calls == 10


def test_an_unseeded_split_in_setup_is_the_same_at_each_start():
    splits = []

    class Splitting(Model):
        def __init__(self):
            super().__init__()
            torch.seed()

        def setup(self, stage):
            splits.append(list(random_split(range(100), [8, 92])[0]))

    interrupted(lambda clock: fit(clock, model=Splitting), at_batches(3, 6))
    assert splits == splits[:1] * 3


def test_a_generator_goes_on_across_epochs(messages):
    def script(clock):
        return fit(clock, loader=lambda: (torch.rand(2) + n for n in range(100)), limit_train_batches=4)

    assert interrupted(script, at_batches(2, 7)) == (in_peace(script), 2)
    assert flaws(messages) == []


class Noted(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        with open("loads", "a") as loads:
            print(index, file=loads)
        return index + torch.rand(()).item()


def collate(samples):
    assert [type(sample) for sample in samples] == [float] * 2
    return torch.tensor(samples)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers_load_no_sample_that_is_skipped(context):
    def loader():
        return DataLoader(Noted(), 2, True, num_workers=1, collate_fn=collate, multiprocessing_context=context)

    def script(clock):
        return fit(clock, loader=loader, max_epochs=1)

    assert interrupted(script, at_batches(15)) == (in_peace(script), 1)
    # Two batches were fetched ahead.
    assert len(Path("ours/loads").read_text().split()) <= 44


def test_the_script_may_use_persistent_workers_itself():
    class Peeking(Model):
        def val_dataloader(self):
            return DataLoader(Noted(), 8, num_workers=1, persistent_workers=True, multiprocessing_context="fork")

        def on_train_epoch_end(self):
            self.first.bias.data += next(iter(self.trainer.val_dataloaders)).sum().float() / 100

    def script(clock):
        return fit(clock, model=Peeking)

    assert interrupted(script, at_batches(6)) == (in_peace(script), 1)


def test_the_workers_of_a_loader_that_was_replaced_end_at_once():
    def script(clock):
        counts = []

        class Rebuilding(Model):
            def train_dataloader(self):
                return DataLoader(range(8), 2, num_workers=1, persistent_workers=True, multiprocessing_context="fork")

            def on_train_epoch_end(self):
                counts.append(len(set(multiprocessing.active_children()) - before))

        before = set(multiprocessing.active_children())
        fit(clock, model=Rebuilding, reload_dataloaders_every_n_epochs=1)
        return counts

    gc.disable()
    try:
        assert interrupted(script, Clock())[0] == in_peace(script)
    finally:
        gc.enable()


class Lengthless(Dataset):
    def __len__(self):
        raise NotImplementedError

    def __getitem__(self, index):
        return index


class Odd(Model):
    def __init__(self):
        super().__init__()
        self.lazy, self.function = torch.nn.LazyBatchNorm1d(), eval("lambda: 0", {})
        self.generators = [random.SystemRandom(), random.Random(1)]

    def train_dataloader(self):
        return DataLoader(Lengthless(), 2, sampler=range(8))

    def on_train_batch_start(self, *_):
        self.lazy(torch.ones(2, 1))

    def on_train_epoch_start(self):
        self.scale = self.generators[1].random()


Output = namedtuple("Output", "loss")


class Measuring(Model):
    def __init__(self):
        super().__init__()
        self.running, self.outputs = torchmetrics.aggregation.RunningMean(3), []
        self.range = torchmetrics.wrappers.MinMaxMetric(torchmetrics.MeanMetric())

    def on_train_batch_end(self, output, *_):
        self.outputs.append(Output(output["loss"]))
        self.running.update(output["loss"])
        self.range.update(output["loss"])
        self.scale = float(self.running.compute() + self.range.compute()["min"] + self.outputs[0].loss) / 10

    def on_save_checkpoint(self, checkpoint):
        checkpoint["scale"] = self.scale

    def on_load_checkpoint(self, checkpoint):
        self.scale = checkpoint["scale"]


class Teaching(Model):
    def configure_optimizers(self):
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer := super().configure_optimizers(), 5)
        return optimizer

    def on_train_epoch_start(self):
        self.schedule.step()
        self.teacher = copy.deepcopy(self.first)

    def training_step(self, batch, index):
        return super().training_step(batch, index) + (self.teacher.weight.detach() - self.first.weight).square().sum()


class Shared(Dataset):
    def __init__(self):
        self.tensor, self.value = torch.zeros(()).share_memory_(), multiprocessing.get_context("fork").Value("i")

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + float(self.tensor) + self.value.value


def share_the_epoch(trainer, module):
    if trainer.current_epoch:
        trainer.train_dataloader.dataset.tensor.fill_(trainer.current_epoch)
        trainer.train_dataloader.dataset.value.value = trainer.current_epoch


def with_shared_memory():
    return DataLoader(Shared(), 2, num_workers=1, persistent_workers=True, multiprocessing_context="fork")


def pruning(permanent):
    return pl.callbacks.ModelPruning("l1_unstructured", amount=0.25, make_pruning_permanent=permanent)


SCRIPTS = {
    "objects that resist a look": lambda clock: fit(clock, model=Odd, num_sanity_val_steps=0),
    "wrapped metrics and named outputs": lambda clock: fit(clock, model=Measuring),
    "a teacher and a scheduler of the script's": lambda clock: fit(clock, model=Teaching),
    "memory shared with workers": lambda clock: fit(clock, at_epoch_start(share_the_epoch), loader=with_shared_memory),
    "pruning": lambda clock: fit(clock, pruning(True)),
    "pruning that stays": lambda clock: fit(clock, pruning(False)),
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_state_that_no_checkpoint_holds(script, messages):
    assert interrupted(script, at_batches(6, 9)) == (in_peace(script), 2)
    assert flaws(messages) == []


class Counting:
    passes = 0

    def __len__(self):
        return 8

    def __iter__(self):
        self.passes += 1
        return iter(torch.randperm(8, generator=torch.Generator().manual_seed(self.passes)).tolist())


class Unrepeatable(IterableDataset):
    def __iter__(self):
        return (os.urandom(1)[0] / 256 + n for n in range(8))


def attempt():
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def peeked():
    loader = DataLoader(range(8), 2, num_workers=1, persistent_workers=True)
    next(iter(loader))
    return loader


INEXACT = {
    "the sampler (BatchSampler of Counting) gave another order": lambda: DataLoader(range(8), 2, sampler=Counting()),
    "num_workers is 1, and was 0": lambda: DataLoader(range(8), 2, num_workers=attempt()),
    "a stream gave other batches": lambda: DataLoader(Unrepeatable(), 2),
    "another size or split": lambda: DataLoader(torch.utils.data.Subset(range(9), range(attempt(), 8 + attempt())), 2),
    "workers of a DataLoader are not known": peeked,
}
if hasattr(DataLoader([]), "in_order"):
    INEXACT["in_order=False"] = lambda: DataLoader(range(8), 2, num_workers=1, in_order=False)


@pytest.mark.parametrize("batch", [4, 6], ids=["between epochs", "within one"])
@pytest.mark.parametrize(("reason", "loader"), INEXACT.items(), ids=INEXACT)
def test_what_cannot_be_exact_resumes_and_says_why(reason, loader, batch, messages):
    clock = at_batches(batch)
    assert interrupted(lambda callback: fit(callback, loader=loader, limit_val_batches=0), clock)[1] == 1
    assert clock.calls == 12
    (line,) = flaws(messages)
    assert reason in line


def test_a_long_replay_shows_its_progress(monkeypatch, messages):
    monkeypatch.setattr(recorder, "_SECONDS_BETWEEN_PROGRESS_LINES", -1)
    interrupted(lambda clock: fit(clock, loader=lambda: DataLoader(Unrepeatable(), 2)), at_batches(2))
    assert "Replaying the data to where it stopped: batch 2 of 3." in messages


def test_on_an_unknown_torch_it_resumes_at_the_right_step(monkeypatch, messages):
    monkeypatch.setattr(torch_internals, "_ITERATOR_NAMES", {"_renamed"})
    clock = at_batches(6)
    with pytest.warns(UserWarning, match="does not know this release of torch .*_renamed"):
        assert interrupted(fit, clock)[1] == 1
    assert (clock.calls, len(flaws(messages))) == (12, 1)


def test_a_batch_that_cannot_be_saved_does_not_fail_the_save(messages):
    class Batch(torch.Tensor):
        pass

    clock = at_batches(2)
    loader = DataLoader(Unrepeatable(), 2, collate_fn=lambda each: torch.tensor(each).as_subclass(Batch))
    assert interrupted(lambda callback: fit(callback, loader=lambda: loader), clock)[1] == 1
    assert "could not be recorded" in flaws(messages)[0]


def tables(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("metrics.csv")}


@pytest.mark.parametrize("used_early", [False, True])
@pytest.mark.parametrize("version", [None, 3, "mine"])
def test_one_table_with_all_rows(version, used_early):
    def script(clock):
        logger = pl.loggers.CSVLogger("logs", version=version)
        if used_early:
            logger.log_hyperparams({"site": "here"})
        fit(clock, logger=logger)

    interrupted(script, at_batches(3, 6))
    in_peace(script)
    assert tables("ours") == tables("stock") != {}


def test_the_best_models_of_a_folder_that_is_new_at_each_start():
    def script(clock):
        saving = pl.callbacks.ModelCheckpoint(f"saved/{attempt()}", monitor="val", mode="max")
        fit(clock, saving, enable_checkpointing=True)
        return Path(saving.best_model_path).name, float(saving.best_model_score), Path(saving.best_model_path).exists()

    expected = in_peace(script)
    assert "epoch=0" in expected[0]
    assert interrupted(script, at_batches(6)) == (expected, 1)


def test_tensorboard_stays_in_its_folder():
    pytest.importorskip("tensorboardX")
    interrupted(lambda clock: fit(clock, logger=pl.loggers.TensorBoardLogger("logs")), at_batches(6))
    assert os.listdir("ours/logs/lightning_logs") == ["version_0"]


def test_the_cli_does_not_refuse_its_own_config(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])

    def script(clock):
        logger = {"class_path": "pytorch_lightning.loggers.CSVLogger", "init_args": {"save_dir": "logs"}}
        defaults = {**QUIET, "max_epochs": 2, "logger": logger, "callbacks": [clock]}
        LightningCLI(Model, trainer_defaults=defaults, args=["fit"], seed_everything_default=1)

    assert interrupted(script, at_batches(3))[1] == 1
    assert [str(path) for path in Path("ours/logs").rglob("config.yaml")] == [
        "ours/logs/lightning_logs/version_0/config.yaml"
    ]


@pytest.mark.parametrize("used_early", [False, True])
def test_mlflow_goes_on_in_its_run(tmp_path, monkeypatch, used_early):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    uri, used = f"file:{tmp_path}/runs", []

    def script(clock):
        used.append(logger := pl.loggers.MLFlowLogger(tracking_uri=uri))
        if used_early:
            logger.log_hyperparams({"site": "here"})
        fit(clock, logger=logger, model=lambda: Model(started=str(time.time())))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        interrupted(script, at_batches(6))
        client = mlflow.MlflowClient(uri)
    assert [each.step for each in client.get_metric_history(used[0].run_id, "loss")] == list(range(12))
    assert client.get_run(used[0].run_id).info.status == "FINISHED"


@pytest.mark.parametrize("named", [False, True])
def test_wandb_goes_on_in_its_run_unless_one_is_named(named):
    wandb = pytest.importorskip("wandb")
    ids = []

    def script(clock):
        logger = pl.loggers.WandbLogger(offline=True, id=f"run{attempt()}" if named else None)
        try:
            fit(clock, logger=logger)
        finally:
            ids.append(logger.version)
            wandb.finish()

    interrupted(script, at_batches(6))
    assert len(set(ids)) == 1 + named


def test_wandb_goes_on_though_the_logger_began_a_run_before_the_fit():
    wandb = pytest.importorskip("wandb")
    seen = []

    def script(clock):
        logger, watched = pl.loggers.WandbLogger(offline=True), torch.nn.Linear(1, 1)
        held = logger.experiment
        config = held.config
        config["site"] = "here"
        logger.watch(watched, log_graph=False)
        try:
            fit(clock, logger=logger)
        finally:
            held.log({"after": 1})
            config["late"] = 1
            assert wandb.run.config["late"] == 1
            held.unwatch(watched)
            seen.append((logger.version, held.id, wandb.run.id, wandb.run.config["site"], wandb.run.summary["after"]))
            held.finish()

    assert interrupted(script, at_batches(6))[1] == 1
    assert seen == [(*[seen[0][0]] * 3, "here", 1)] * 2
    assert wandb.run is None


@pytest.mark.filterwarnings("ignore:There is a wandb run already")
@pytest.mark.parametrize(("is_passed", "named"), [(False, False), (True, False), (False, True)])
def test_a_wandb_run_that_the_script_began_goes_on_unless_it_is_named(caplog, is_passed, named):
    wandb = pytest.importorskip("wandb")
    seen = []

    def script(clock):
        options = {"project": "p", "group": "g", "name": "n", "tags": ["t"], "config": {"site": "here"}}
        options["settings"] = wandb.Settings(base_url="http://127.0.0.1:9", disable_git=True)
        with wandb.init(mode="offline", id=f"attempt{attempt()}" if named else None, **options) as run:
            try:
                fit(clock, logger=pl.loggers.WandbLogger(experiment=run if is_passed else None))
            finally:
                run.log({"after": 1})
                now = wandb.run
                seen.append(now.id)
                assert (run.id, now.project, now.group, now.name, now.tags) == (now.id, "p", "g", "n", ("t",))
                assert (now.offline, now.config["site"], now.summary["after"]) == (True, "here", 1)
                assert (now.settings.base_url, now.settings.disable_git) == ("http://127.0.0.1:9", True)

    interrupted(script, at_batches(6))
    assert (len(seen), len(set(seen)), "is not continued" in caplog.text) == (2, 1 + named, named)
    assert wandb.run is None


@pytest.mark.filterwarnings("ignore:There is a wandb run already")
def test_a_disabled_wandb_is_left_alone(caplog):
    wandb = pytest.importorskip("wandb")

    def script(clock):
        with wandb.init(mode="disabled"):
            fit(clock, logger=pl.loggers.WandbLogger())

    assert (interrupted(script, at_batches(6))[1], "W&B" in caplog.text) == (1, False)


def test_a_wandb_run_that_is_gone_does_not_fail_the_resume(caplog, monkeypatch):
    wandb = pytest.importorskip("wandb")
    ids, init = [], wandb.init

    def refuse_old_runs(**options):
        if options["id"] is not None:
            raise wandb.errors.CommError("it was deleted")
        return init(**options)

    def script(clock):
        try:
            fit(clock, logger=pl.loggers.WandbLogger(offline=True))
        finally:
            ids.append(wandb.run.id)
            wandb.finish()

    monkeypatch.setattr(wandb, "init", refuse_old_runs)
    interrupted(script, at_batches(6))
    assert (len(set(ids)), f"run {ids[0]} cannot be continued" in caplog.text) == (2, True)


def test_a_trainer_inside_a_callback_leaves_the_stop_to_the_outer_one():
    def probe(trainer, module):
        pl.Trainer(max_epochs=1, callbacks=[inner[-1]], **QUIET).fit(Model())

    def script(clock):
        inner.append(clock)
        return fit(pl.callbacks.LambdaCallback(on_train_epoch_end=probe))

    inner = []
    assert interrupted(script, at_batches(6)) == (in_peace(script), 1)
