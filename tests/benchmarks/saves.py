"""Saves of 500 MB: by the clock, by hand, and at a warning. The step itself takes next to no time."""

import contextlib
import itertools
import os
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import pytorch_lightning as pl
import torch
from pytorch_lightning.demos.boring_classes import BoringModel
from reporting import report

from lightning_envs.integration.saving import Saver
from lightning_envs.session import session

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}


class Model(BoringModel):
    def __init__(self):
        super().__init__()
        for number in range(25):
            self.register_buffer(f"block{number}", torch.rand(5_000_000))


def timed(work):
    start = time.perf_counter()
    kept = work()
    seconds = time.perf_counter() - start
    del kept
    return seconds


def fit(root, on_batch_end, **options):
    callback = pl.callbacks.LambdaCallback(on_train_batch_end=on_batch_end)
    trainer = pl.Trainer(default_root_dir=root, callbacks=[callback], enable_model_summary=False, **QUIET, **options)
    with contextlib.suppress(SystemExit):
        trainer.fit(model, torch.utils.data.DataLoader(torch.rand(10_000, 32)))
    return trainer


def held_up(root):
    """All that the steps lose to each of the first two periodic saves, until it is whole. A step sleeps 20 ms."""
    ends, whole = [], {}

    def note(trainer, *_):
        time.sleep(0.02)
        ends.append(time.perf_counter())
        if (latest := session().fit.saver.latest) is not None:
            whole.setdefault(latest["save"], len(ends) - 1)
        if len(whole) == 2:
            raise SystemExit

    os.environ["LIGHTNING_ENVS_SAVE_EVERY"] = "10s"
    with mock.patch.object(Saver, "can_take_spare", return_value=False):
        fit(root, note)
    del os.environ["LIGHTNING_ENVS_SAVE_EVERY"]
    steps = [after - before for before, after in itertools.pairwise(ends)]
    usual, (first, second) = sum(steps[50:250]) / 200, whole.values()
    return [sum(step - usual for step in each) for each in (steps[250:first], steps[first:second])]


def stop(root):
    """From the signal until the save counts."""
    signalled = []

    def warn(trainer, *_):
        if trainer.global_step == 3:
            signalled.append(time.time())
            signal.raise_signal(signal.SIGUSR1)

    trainer = fit(root, warn)
    return trainer, next(Path(root).rglob("latest.json")).stat().st_mtime - signalled[0]


def sync(path):
    with open(path) as file:
        os.fsync(file.fileno())


os.environ["LIGHTNING_ENVS_REQUEUE"] = "off"
model = Model()
copies = [timed(lambda: [each.clone() for each in model.buffers()]) for _ in range(2)]
times = {"copies": copies, "held": held_up("runs/periodic")}
# A process's first save is much the slowest on a virtual machine, which must first be given the memory.
fit("runs/first", lambda *_: None, max_steps=1).save_checkpoint("runs/first.ckpt")
trainer, times["stop"] = stop("runs/warned")
times["plain"] = timed(lambda: trainer.save_checkpoint("runs/by-hand.ckpt"))
report(**times, synced=times["plain"] + timed(lambda: sync("runs/by-hand.ckpt")))
shutil.rmtree("runs")
