"""A small network that trains on two ranks, and has each fault of $FAULTS once: a JSON list of step, kind and rank.

With LIGHTNING_ENVS=off it is set up as a careful user of stock Lightning would. `ckpt_path="last"` passes over the
checkpoint that Lightning writes at a warning; with $NEWEST, the script looks for the newest file by itself.
"""

import hashlib
import json
import os
import signal
import subprocess
import time
from datetime import timedelta
from pathlib import Path

import pytorch_lightning as pl
import torch
from reporting import report
from torch import nn
from torch.utils.data import DataLoader, Dataset

FAULTS = {(step, rank): kind for step, kind, rank in json.loads(os.environ["FAULTS"])}


class Spirals(Dataset):
    def __len__(self):
        return 32_000

    def __getitem__(self, index):
        arm, radius = index % 3, torch.tensor(index / len(self))
        angle = 6 * radius + 2 * torch.pi * arm / 3
        return radius * torch.stack([angle.cos(), angle.sin()]) + 0.02 * torch.randn(2), arm


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        hidden = (nn.Linear(2, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 128), nn.ReLU())
        self.net = nn.Sequential(*hidden, nn.Linear(128, 3))

    def training_step(self, batch):
        # The time that an accelerator would take.
        time.sleep(0.04)
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.003)


class Faults(pl.Callback):
    def on_train_start(self, trainer, module):
        if trainer.is_global_zero:
            report(began=trainer.global_step, time=time.time())

    def on_train_batch_start(self, trainer, *_):
        kind = FAULTS.get((trainer.global_step, trainer.global_rank))
        if kind is None or (marker := Path(f"fault-{trainer.global_step}")).exists():
            return
        marker.touch()
        report(fault=kind, step=trainer.global_step, time=time.time())
        if kind == "warning":
            subprocess.run(["scancel", "--signal=USR1", os.environ["SLURM_JOB_ID"]], check=True, timeout=30)
        elif kind == "kill":
            signal.raise_signal(signal.SIGKILL)
        else:
            time.sleep(3600)


pl.seed_everything(0)
model, callbacks, strategy, ckpt_path = Classifier(), [Faults()], "ddp", None
if is_stock := os.environ.get("LIGHTNING_ENVS") == "off":
    interval, limit = (timedelta(seconds=int(os.environ[name])) for name in ("SAVE_EVERY", "HANG_LIMIT"))
    callbacks.append(pl.callbacks.ModelCheckpoint("checkpoints", train_time_interval=interval, save_last=True))
    strategy, ckpt_path = pl.strategies.DDPStrategy(timeout=limit), "last"
    if "NEWEST" in os.environ:
        saved = [*Path().glob("hpc_ckpt_*.ckpt"), *Path().glob("checkpoints/last.ckpt")]
        ckpt_path = max(saved, key=os.path.getmtime, default=None)
quiet = {"logger": False, "enable_checkpointing": is_stock, "enable_progress_bar": False, "enable_model_summary": False}
shape = {"num_nodes": 2, "devices": 1, "strategy": strategy}
trainer = pl.Trainer(max_steps=int(os.environ["STEPS"]), callbacks=callbacks, **shape, **quiet)
trainer.fit(model, DataLoader(Spirals(), 32, shuffle=True, num_workers=1), ckpt_path=ckpt_path)
if trainer.is_global_zero:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    report(weights=hashlib.sha256(weights).hexdigest(), step=trainer.global_step, time=time.time())
