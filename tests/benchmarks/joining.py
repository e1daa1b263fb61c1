"""From a rank being ready to its process group being up. The hosts share one clock."""

import os
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from reporting import report


def build():
    return pl.Trainer(devices=1, num_nodes=2, strategy="ddp", logger=False)


rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["SLURM_PROCID"])
# Under mpirun both sides do their MPI work while the Trainer is built.
trainer = None if "COUNT_BUILDING" in os.environ else build()
Path(f"imported-{rank}").touch()
while not Path(f"imported-{1 - rank}").exists():
    time.sleep(0.001)
time.sleep(float(os.environ.get("LATE", 0)) * (rank == 0))
ready = time.monotonic()
trainer = trainer or build()
trainer.strategy.setup_environment()
report(ready=ready, joined=time.monotonic())
assert trainer.strategy.reduce(torch.ones(1), reduce_op="sum") == 2
