"""The packets with data that reach rank 0's store in a second, while two ranks train and nothing else happens."""

import os
import re
import subprocess
import time

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel, RandomDataset
from reporting import report
from torch.utils.data import DataLoader

EARLY, LATE = 100, 1100
seen = {}


def packets():
    command = ["ss", "-Htin", f"sport = :{os.environ['MASTER_PORT']}"]
    counts = re.findall(r"data_segs_in:(\d+)", subprocess.check_output(command, text=True))
    assert counts, "The store has no connections"
    return sum(map(int, counts))


class Model(BoringModel):
    def on_train_batch_end(self, *_):
        time.sleep(0.02)
        if self.global_rank == 0 and self.global_step in (EARLY, LATE):
            seen[self.global_step] = packets(), time.monotonic()


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
# The last step is beyond the count, which the end of the fit would disturb.
trainer = pl.Trainer(max_steps=LATE + 10, num_nodes=2, devices=1, strategy="ddp", **quiet)
trainer.fit(Model(), DataLoader(RandomDataset(32, 500), shuffle=True))
if trainer.is_global_zero:
    report(rate=(seen[LATE][0] - seen[EARLY][0]) / (seen[LATE][1] - seen[EARLY][1]))
