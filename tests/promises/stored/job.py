"""The script that wrote the folders beside it, each under the release that it is named after.

It ran as two launches of Slurm job 77, with SEED=1 and SEED=2, and each got SIGTERM in its ninth step. To add a
release, call `write` of ../test_stored.py with that release's interpreter.
"""

import json
import os
import signal

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import lightning_envs

first_start = "SLURM_RESTART_COUNT" not in os.environ
seen = []


class Model(pl.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def training_step(self, batch, index):
        seen.append([self.global_step, *batch.tolist()])
        if first_start and self.global_step == 8:
            signal.raise_signal(signal.SIGTERM)
        return (self.weight - batch.float().mean()).square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr, momentum=0.5)


seed = int(os.environ["SEED"])
kept = lightning_envs.share("tracker", lambda: {"seed": seed, "first_start": first_start}, keep_in="state")
model = Model(0.05)
loader = (StatefulDataLoader if seed == 2 else DataLoader)(range(12), batch_size=2)
pl.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False).fit(model, loader)
print(json.dumps({"run": lightning_envs.run_id(), "kept": kept, "seen": seen, "weight": model.weight.item()}))
