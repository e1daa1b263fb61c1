"""An ordinary script in which rank $CULPRIT has the fault $FAULT at batch 5 of the stage $STAGE, in the first attempt.

A FAULT that is not listed here is a shell line.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time

import pytorch_lightning as pl
import torch
from reporting import report
from torch.utils import data

FAULT, STAGE = os.environ.get("FAULT", "none"), os.environ.get("STAGE", "fit")


def is_culprit():
    is_first = "SLURM_RESTART_COUNT" not in os.environ or "ALWAYS" in os.environ
    return is_first and os.environ.get("RANK", os.environ.get("SLURM_PROCID")) == os.environ.get("CULPRIT", "1")


def misbehave(module):
    report(fault=time.time())
    if FAULT in ("sleep", "worker", "nap", "prepare"):
        time.sleep(8 if FAULT == "nap" else 600)
    elif FAULT == "gil":
        ctypes.PyDLL(None).sleep(600)
    elif FAULT == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif FAULT == "collective":
        module.trainer.strategy.barrier()
    elif FAULT == "error":
        raise ValueError("a secret")
    elif FAULT not in ("none", "slow", "straggler"):
        subprocess.run(FAULT, shell=True, check=False, env={**os.environ, "OWN_PID": str(os.getpid())})


class Samples(data.Dataset):
    def __init__(self):
        self.sticks, self.loaded = FAULT == "worker" and is_culprit(), 0

    def __len__(self):
        return 120

    def __getitem__(self, index):
        self.loaded += 1
        if self.sticks and self.loaded == 6:
            misbehave(None)
        return torch.ones(2) * index / 120


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(2, 1)

    def training_step(self, batch, index):
        if index == 5 and is_culprit() and FAULT != "worker":
            misbehave(self)
        time.sleep(0.15 if FAULT == "straggler" and is_culprit() else 0.05)
        return self.net(batch).square().mean()

    def prepare_data(self):
        if FAULT == "prepare" and is_culprit():
            misbehave(self)

    test_step = predict_step = training_step

    def validation_step(self, batch, index):
        time.sleep(0.2 if FAULT == "slow" and is_culprit() else 0)

    def on_save_checkpoint(self, checkpoint):
        with open(os.devnull, "wb", buffering=0) as file:
            for _ in range(40 * (FAULT == "slow" and self.global_rank == 0)):
                file.write(b"weights")
                time.sleep(0.3)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def own_loop():
    import lightning_envs

    lightning_envs.init_process_group()
    for index in range(10):
        lightning_envs.should_stop()
        if index == 5 and is_culprit():
            misbehave(None)
        torch.distributed.barrier()
    time.sleep(7)


if __name__ == "__main__":
    if STAGE == "loop":
        sys.exit(own_loop())
    options = {"logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    trainer = pl.Trainer(max_epochs=1, strategy="ddp", enable_checkpointing=FAULT == "slow", **options)
    loader = data.DataLoader(Samples(), num_workers=1, multiprocessing_context=os.environ.get("WORKERS", "fork"))
    getattr(trainer, STAGE)(Model(), *[loader] * (2 if STAGE == "fit" else 1))
