"""The first start stops at the given batch. Each later one reports the time from `fit` to its first batch."""

import contextlib
import signal
import sys
import time

import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel, RandomDataset
from reporting import report
from torch.utils.data import DataLoader

STOP = int(sys.argv[1])


class Model(BoringModel):
    def on_train_batch_start(self, batch, index):
        if index == STOP - 1:
            signal.raise_signal(signal.SIGUSR1)
        elif index == STOP:
            report(seconds=time.perf_counter() - start)
            sys.exit()


torch.manual_seed(0)
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
trainer, loader = pl.Trainer(max_epochs=1, **quiet), DataLoader(RandomDataset(32, 1_600_032), 32, shuffle=True)
start = time.perf_counter()
with contextlib.suppress(SystemExit):
    trainer.fit(Model(), loader)
