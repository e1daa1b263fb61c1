"""A small fit whose module gets the hooks that a test names."""

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from tests.resumes.attempts import QUIET


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(1, 8), nn.BatchNorm1d(8)).requires_grad_(False)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(8, 1))

    def forward(self, samples):
        return self.head(self.encoder(samples.float()[:, None]))

    def training_step(self, samples, index):
        return self(samples).square().mean()

    def validation_step(self, samples, index):
        self.log("score", float(abs(self.current_epoch - 1)), batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.head.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)]


def fit(*callbacks, ckpt_path=None, **hooks):
    torch.manual_seed(0)
    model = type("Hooked", (Model,), hooks)()
    saves = any(isinstance(each, ModelCheckpoint) for each in callbacks)
    trainer = pl.Trainer(max_epochs=3, callbacks=list(callbacks), **{**QUIET, "enable_checkpointing": saves})
    trainer.fit(model, DataLoader(range(12), 3, shuffle=True), DataLoader(range(3), 3), ckpt_path=ckpt_path)
    return {name: each.tolist() for name, each in model.state_dict().items()}


def best():
    return ModelCheckpoint("saved", "best", monitor="score", save_on_train_epoch_end=False)


def flaws(messages):
    return [each for each in messages if "not exact" in each]
