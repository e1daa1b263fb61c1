"""Fits whose step sleeps 50 ms, with and without the pre-emption callback."""

import itertools
import statistics
import sys
import time

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel
from reporting import report

from lightning_envs import SlurmNodelistEnvironment
from lightning_envs.integration.boundaries import Boundaries

own_times = []
before_batch = Boundaries.before_batch


def timed_before_batch(*arguments, **options):
    start = time.perf_counter()
    result = before_batch(*arguments, **options)
    own_times.append(time.perf_counter() - start)
    return result


Boundaries.before_batch = timed_before_batch


def step_time(auto_requeue):
    starts = []

    class Model(BoringModel):
        def training_step(self, batch, index):
            starts.append(time.perf_counter())
            time.sleep(0.05)
            return super().training_step(batch, index)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    pl.Trainer(max_steps=32, plugins=[SlurmNodelistEnvironment(auto_requeue)], **quiet).fit(Model())
    return statistics.median(after - before for before, after in itertools.pairwise(starts))


for _ in range(int(sys.argv[1])):
    own_times.clear()
    times = {"ours": step_time(True), "baseline": step_time(False), "own": statistics.mean(own_times)}
    pl.utilities.rank_zero_only(report)(**times)
