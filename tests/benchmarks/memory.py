"""Rank 0's own memory and the store's keys, early and late in 100,000 steps. Rank 0 holds the store."""

import os

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel, RandomDataset
from reporting import report
from torch.distributed.distributed_c10d import _get_default_store
from torch.utils.data import DataLoader

EARLY, LATE = 10_000, 100_000
seen = {}


class Model(BoringModel):
    def on_train_batch_end(self, *_):
        if self.global_step in (EARLY, LATE):
            with open("/proc/self/statm") as status:
                resident, of_files = map(int, status.read().split()[1:3])
            # The kernel drops the pages of libraries as it likes, which could hide growth.
            mib = (resident - of_files) * os.sysconf("SC_PAGE_SIZE") / 2**20
            seen[self.global_step] = mib, _get_default_store().num_keys()


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 2}
trainer = pl.Trainer(max_steps=LATE, num_nodes=2, devices=1, strategy="ddp", **quiet)
trainer.fit(Model(), DataLoader(RandomDataset(32, 2000), shuffle=True), DataLoader(RandomDataset(32, 4)))
if trainer.is_global_zero:
    report(mib=seen[LATE][0] - seen[EARLY][0], keys=seen[LATE][1] - seen[EARLY][1])
