"""Ordinary scripts, made up from a seed."""

import random
from collections import UserList
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning import callbacks
from pytorch_lightning.utilities import CombinedLoader
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.resumes.attempts import QUIET

SHARED_GENERATOR = random.Random()


class Samples(data.Dataset):
    def __init__(self, size):
        self.x = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
        self.own, self.late, self.strength = np.random.default_rng(size), None, 1.0

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.late = self.late or random.Random(getattr(data.get_worker_info(), "seed", 3))
        noise = np.random.rand() + random.random() + self.own.random() + self.late.random() + SHARED_GENERATOR.random()
        return self.x[index] + self.strength * (torch.rand(4) + noise) / 20


class Stream(data.IterableDataset):
    def __init__(self, size):
        self.samples = Samples(size)

    def __iter__(self):
        worker = data.get_worker_info()
        buffer = list(range(len(self.samples)))[slice(worker.id, None, worker.num_workers) if worker else slice(None)]
        while buffer:
            yield self.samples[buffer.pop(int(torch.randint(len(buffer), ())))]
        random.random()


class SizedStream(Stream):
    def __len__(self):
        return len(self.samples)


class Counting(data.IterableDataset):
    """Knows its own place."""

    def __init__(self, size):
        self.samples, self.place = Samples(size), 0

    def __iter__(self):
        while self.place < len(self.samples):
            self.place += 1
            yield self.samples[self.place - 1]
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class LazyBatches:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size // 3

    def __iter__(self):
        left = list(range(self.size))
        for _ in range(len(self)):
            yield [left.pop(int(torch.randint(len(left), ()))), left.pop(np.random.randint(len(left)))]


class Wrapped:
    def __init__(self, loader):
        self.loader = loader

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return (batch * 1.5 for batch in self.loader)


KINDS = [
    *("sequential", "shuffled", "generator", "replacement", "weighted", "distributed", "lazy", "subset"),
    *("stream", "sized stream", "stateful", "stateful stream", "counting", "wrapped", "list"),
]


def make_loader(kind, size, workers, persistent):
    options = {"num_workers": workers, "persistent_workers": persistent and workers > 0, "batch_size": 2}
    options["multiprocessing_context"] = "fork" if workers else None
    samples, generator = Samples(size), torch.Generator().manual_seed(5)
    if kind == "lazy":
        return data.DataLoader(samples, batch_sampler=LazyBatches(size), **{**options, "batch_size": 1})
    if kind == "wrapped":
        return Wrapped(data.DataLoader(samples, shuffle=True, **{**options, "persistent_workers": False}))
    if kind == "list":
        return UserList(data.DataLoader(samples, batch_size=2, shuffle=True))
    cls = StatefulDataLoader if kind in ("stateful", "stateful stream", "counting") else data.DataLoader
    dataset = {"stream": Stream, "stateful stream": Stream, "sized stream": SizedStream, "counting": Counting}
    more = {
        "shuffled": {"shuffle": True},
        "stateful": {"shuffle": True},
        "generator": {"shuffle": True, "generator": generator},
        "replacement": {"sampler": data.RandomSampler(samples, True, size, generator)},
        "weighted": {"sampler": data.WeightedRandomSampler(range(1, size + 1), size)},
        "distributed": {"sampler": data.DistributedSampler(samples, 1, 0)},
        "subset": {"sampler": data.SubsetRandomSampler(range(size))},
    }
    return cls(dataset.get(kind, Samples)(size), **options, **more.get(kind, {}))


class Loaders(pl.LightningDataModule):
    def __init__(self, choices):
        super().__init__()
        self.choices, self.extra = choices, 0

    def train_dataloader(self):
        choices = self.choices
        size = 12 + self.extra + 2 * self.trainer.current_epoch + 2 * random.randrange(2)
        first = make_loader(choices["kind"], size, choices["workers"], choices["persistent"])
        if choices["second"] is None:
            return first
        return CombinedLoader([first, make_loader(choices["second"], 8, 0, False)], choices["mode"])

    def val_dataloader(self):
        choices = self.choices
        loader = make_loader(choices["validation"], 8, choices["validation workers"], choices["persistent"])
        return [loader, make_loader("sequential", 4, 0, False)] if choices["two validations"] else loader


class Model(pl.LightningModule):
    def __init__(self, choices):
        super().__init__()
        self.choices, self.automatic_optimization = choices, not choices["manual"]
        self.backbone = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.2), torch.nn.BatchNorm1d(2))
        self.head = torch.nn.Linear(4, 1)
        self.register_buffer("drift", torch.zeros(()), persistent=False)
        self.mean = torchmetrics.MeanMetric()
        self.errors = torchmetrics.MetricCollection([torchmetrics.MeanSquaredError(), torchmetrics.R2Score()])
        self.noise, self.scale, self.losses = torch.Generator().manual_seed(1), 1.0, []

    def loss(self, batch):
        x = torch.cat([each for each in batch if each is not None]) if isinstance(batch, list) else batch
        guess = self.head(self.backbone(torch.stack([x, x.flip(1)], 1))).mean((1, 2))
        return (guess - x.sum(1)).square().mean() * self.scale, guess.detach(), x.sum(1)

    def on_train_epoch_start(self):
        if self.choices["module's hook"]:
            self.scale *= 0.9
            self.bend = torch.nn.functional.softplus if self.current_epoch % 2 else abs
            self.head.bias.data += torch.rand(()) / 10

    def training_step(self, batch, index):
        loss, guess, truth = self.loss(batch)
        loss = getattr(self, "bend", abs)(loss) * (1 + self.drift + torch.rand((), generator=self.noise) / 10)
        self.drift += 0.001
        self.losses.append(loss.detach())
        self.mean(loss.detach())
        self.errors.update(guess, truth)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(truth))
        self.log("worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        if index % 2:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return None

    def on_train_epoch_end(self):
        self.log_dict({"median": torch.stack(self.losses).median(), **self.errors.compute()})
        self.losses.clear()
        self.errors.reset()

    def validation_step(self, batch, index, dataloader_idx=0):
        name = ["val", "other"][dataloader_idx]
        loss = self.loss(batch)[0] + torch.rand(()) / 100
        self.log(name, loss, on_step=self.choices["logs validation steps"], batch_size=2, add_dataloader_idx=False)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([each for each in self.parameters() if each.requires_grad], lr=0.02)
        if self.choices["estimates steps"] and self.trainer.estimated_stepping_batches < 0:
            raise AssertionError
        scheduler = {
            "step": lambda: {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.9), "interval": "step"},
            "epoch": lambda: {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)},
            "plateau": lambda: {
                "scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5),
                "monitor": "loss_epoch",
            },
        }
        return [optimizer], [scheduler[self.choices["scheduler"]]()] * self.automatic_optimization


class Curriculum(pl.Callback):
    def on_train_epoch_start(self, trainer, module):
        for group in trainer.optimizers[0].param_groups:
            group["lr"] *= 0.7
        if trainer.current_epoch == 1:
            module.backbone[1].p = 0.4
        if isinstance(dataset := getattr(trainer.train_dataloader, "dataset", None), Samples):
            dataset.strength = 2.0 + trainer.current_epoch

    def on_train_epoch_end(self, trainer, module):
        trainer.datamodule.extra += 2


class Swapping(pl.Callback):
    """Validates an average of the weights, and keeps the others where no checkpoint sees them."""

    average = None

    def on_train_batch_end(self, trainer, module, *_):
        weight = module.head.weight.detach()
        self.average = weight.clone() if self.average is None else (self.average + weight) / 2

    def on_validation_start(self, trainer, module):
        if not trainer.sanity_checking:
            self.own = module.head.weight.detach().clone()
            module.head.weight.data.copy_(self.average)

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            module.head.weight.data.copy_(self.own)

    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]


CALLBACKS = {
    "curriculum": Curriculum,
    "swapping": Swapping,
    "finetuning": lambda: callbacks.BackboneFinetuning(1),
    "stopping": lambda: callbacks.EarlyStopping("loss_epoch", 1, 1, check_on_train_epoch_end=True),
    "best": lambda: callbacks.ModelCheckpoint(
        monitor="val", save_top_k=2, save_last=True, save_on_train_epoch_end=False
    ),
    "every": lambda: callbacks.ModelCheckpoint(every_n_train_steps=3, filename="every-{step}"),
    "epochs": callbacks.ModelCheckpoint,
    "rates": callbacks.LearningRateMonitor,
    "bar": callbacks.TQDMProgressBar,
    "accumulation": lambda: callbacks.GradientAccumulationScheduler({1: 2}),
    "swa": lambda: callbacks.StochasticWeightAveraging(0.01, 2, 2),
    "ema": lambda: getattr(callbacks, "EMAWeightAveraging", lambda decay: pl.Callback())(decay=0.8),
}


def choose(seed):
    dice = random.Random(seed)

    def one_in(count):
        return dice.randrange(count) == 0

    choices = {
        "kind": KINDS[seed % len(KINDS)],
        "workers": dice.choice([0, 0, 1, 2]),
        "persistent": one_in(2),
        "second": dice.choice([None] * 6 + ["shuffled", "lazy", "stream"]),
        "mode": dice.choice(["min_size", "max_size_cycle", "max_size"]),
        "validation": dice.choice(["sequential", "generator", "stream"]),
        "validation workers": int(one_in(4)),
        "two validations": one_in(4),
        "logs validation steps": one_in(4),
        "manual": one_in(6),
        "module's hook": one_in(2),
        "estimates steps": one_in(4),
        "scheduler": dice.choice(["step", "epoch", "plateau"]),
        "callbacks": [name for name in CALLBACKS if name != "epochs" and one_in(4)],
    }
    trainer = {
        "max_epochs": 3,
        "max_steps": dice.choice([-1, -1, -1, 8, 12]),
        "accumulate_grad_batches": dice.choice([1, 1, 2, 3]),
        "val_check_interval": dice.choice([1.0, 1.0, 2]),
        "check_val_every_n_epoch": dice.choice([1, 1, 1, 2]),
        "limit_train_batches": dice.choice([None, None, 4]),
        "limit_val_batches": dice.choice([None, None, 2]),
        "num_sanity_val_steps": dice.choice([0, 2]),
        "reload_dataloaders_every_n_epochs": dice.choice([0, 0, 1, 2]),
        "log_every_n_steps": dice.choice([1, 2]),
    }
    _leave_out_what_lightning_refuses(choices, trainer)
    return {**choices, "trainer": trainer}


def _leave_out_what_lightning_refuses(choices, trainer):
    names = set(choices["callbacks"])
    has_length = not {choices["kind"], choices["second"]} & {"stream", "stateful stream", "counting"}
    if choices["manual"] or not has_length or choices["scheduler"] == "plateau" or names & {"finetuning", "ema"}:
        names.discard("swa")
    if choices["manual"] or "swa" in names:
        names.discard("accumulation")
    if choices["manual"] or "accumulation" in names:
        trainer["accumulate_grad_batches"] = 1
    if "finetuning" in names:
        choices["scheduler"] = "epoch"
    if choices["logs validation steps"]:
        names.discard("best")
    choices["estimates steps"] &= has_length
    choices["callbacks"] = [name for name in CALLBACKS if name in names]


def script(choices, clock):
    """Return all that must come out the same."""
    pl.seed_everything(7, workers=choices["persistent"])
    SHARED_GENERATOR.seed(7)
    model, own = Model(choices), [CALLBACKS[name]() for name in choices["callbacks"]]
    saves, names = [each for each in own if isinstance(each, callbacks.ModelCheckpoint)], choices["callbacks"]
    options = {"logger": pl.loggers.CSVLogger("logs"), "enable_checkpointing": bool(saves), **choices["trainer"]}
    trainer = pl.Trainer(callbacks=[*own, clock], **{**QUIET, **options, "enable_progress_bar": "bar" in names})
    trainer.fit(model, Loaders(choices))
    tables = {str(path): path.read_text().splitlines() for path in Path().rglob("metrics.csv")}
    return {
        "steps": (trainer.global_step, trainer.current_epoch),
        **{f"{path}:{n}": line for path, lines in tables.items() for n, line in enumerate(lines)},
        "weights": {name: value.tolist() for name, value in model.state_dict().items()},
        "metrics": {name: float(value) for name, value in trainer.callback_metrics.items()},
        "best": [(Path(each.best_model_path).name, str(each.best_model_score)) for each in saves],
        "files": sorted(str(path) for path in Path("logs").rglob("*.ckpt")),
        "next random numbers": (float(torch.rand(())), np.random.rand(), random.random()),
    }
