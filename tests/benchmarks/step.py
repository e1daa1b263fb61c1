"""The mean time of a step that sleeps 20 ms, with shuffled data in two workers on each of two ranks."""

import time

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel, RandomDataset
from reporting import report
from torch.utils.data import DataLoader

WARM_UP, STEPS = 20, 300
starts = []


class Model(BoringModel):
    def training_step(self, batch, index):
        starts.append(time.perf_counter())
        time.sleep(0.02)
        return super().training_step(batch, index)


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
trainer = pl.Trainer(max_steps=WARM_UP + STEPS + 1, num_nodes=2, devices=1, strategy="ddp", **quiet)
trainer.fit(Model(), DataLoader(RandomDataset(32, 50_000), 32, shuffle=True, num_workers=2))
if trainer.is_global_zero:
    report(seconds=(starts[-1] - starts[WARM_UP]) / STEPS)
