"""An ordinary 40-step script that knows nothing of lightning_envs. At step 10 of its first start it runs $SIGNAL.

SIGNAL     a shell line, run by rank $SIGNAL_RANK (default 0), or by the script while it sets up if $IN_SETUP is set
WARM_UP    run a fit on one device first
TRAINER    JSON keyword arguments for Trainer
"""

import json
import os
import subprocess
import time

import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel
from reporting import report
from torch.utils.data import DataLoader


def restarts():
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def send_signal():
    subprocess.run(os.environ["SIGNAL"], shell=True, check=False, env={**os.environ, "OWN_PID": str(os.getpid())})


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def setup(self, stage):
        if "IN_SETUP" in os.environ and not restarts() and self.global_rank == 0:
            send_signal()
            time.sleep(1)

    def training_step(self, batch, index):
        task = os.environ.get("SLURM_ARRAY_TASK_ID")
        report(rank=self.global_rank, step=self.global_step, samples=batch.tolist(), start=restarts(), task=task)
        signals_now = self.global_step == 10 and index % self.trainer.accumulate_grad_batches == 0 and not restarts()
        if signals_now and self.global_rank == int(os.environ.get("SIGNAL_RANK", 0)):
            send_signal()
        # Leaves Slurm the time to deliver the signal.
        time.sleep(0.25 if self.global_step >= 10 and not restarts() else 0)
        return (self.weight - batch.float().mean()).square().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def train_dataloader(self):
        kind = DataLoader
        if "STATEFUL" in os.environ:
            from torchdata.stateful_dataloader import StatefulDataLoader as kind
        return kind(
            range(32),
            batch_size=2,
            shuffle=True,
            num_workers=2,
            multiprocessing_context=os.environ.get("WORKERS", "fork"),
        )


def main():
    pl.seed_everything(1)
    if "WARM_UP" in os.environ:
        pl.Trainer(devices=1, fast_dev_run=True).fit(BoringModel())
    options = json.loads(os.environ.get("TRAINER", "{}"))
    trainer = pl.Trainer(max_steps=40, logger=False, enable_checkpointing=False, enable_progress_bar=False, **options)
    trainer.fit(Model())
    report(rank=trainer.global_rank, finished=True, start=restarts())


if __name__ == "__main__":
    main()
