"""A small fit in this process, which can be killed at any step."""

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LambdaCallback, ModelCheckpoint
from torch.utils.data import DataLoader

from lightning_envs.core import settings
from tests.resumes.attempts import QUIET, Killed, in_peace, restart

AT_EVERY_STEP = {settings.SAVE_EVERY: "0.000001s"}


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(1, 8192), torch.nn.Dropout(0.3), torch.nn.Linear(8192, 1))

    def training_step(self, samples, index):
        return (self.net(samples.float()[:, None] / 12) - 1).square().mean()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["label"] = float(torch.rand(()))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.001)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), "interval": "step"}]


def train(*callbacks, kill_at=None, ckpt_path=None, **said):
    """Return the steps that were trained, and the weights."""
    steps = []

    def note(trainer, *_):
        if trainer.global_step == kill_at:
            raise Killed(137)
        steps.append(trainer.global_step)

    torch.manual_seed(0)
    saves = any(isinstance(each, ModelCheckpoint) for each in callbacks)
    options = {**QUIET, "max_epochs": 3, "enable_checkpointing": saves, **said}
    trainer, model = pl.Trainer(callbacks=[*callbacks, LambdaCallback(on_train_batch_start=note)], **options), Model()
    trainer.fit(model, DataLoader(range(12), 2, shuffle=True), ckpt_path=ckpt_path)
    return steps, [each.tolist() for each in model.parameters()]


def kill(*callbacks, at, **said):
    with pytest.raises(Killed):
        train(*callbacks, kill_at=at, **said)
    restart()


def every_fourth(**options):
    return ModelCheckpoint("saved", "{step}", every_n_train_steps=4, **options)


def unbroken(*callbacks):
    return in_peace(lambda _: train(*callbacks))[1]


def at_step(step, act):
    return LambdaCallback(on_train_batch_start=lambda trainer, *_: trainer.global_step == step and act())
