"""The mean time of a step that sleeps 20 ms, with shuffled data in two workers on each of two ranks.

Two launches take turns, through the pipes named by the arguments, so that the machine's changes of speed reach both.
"""

import sys
import time
from pathlib import Path

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel, RandomDataset
from reporting import report
from torch.utils.data import DataLoader

OWN, OTHER = sys.argv[1:]
TURNS, STEPS_A_TURN = 20, 25
# The first two steps of a turn are not counted, since the other rank has been waiting in the first.
A_TURN = STEPS_A_TURN + 2
starts = []


class Model(BoringModel):
    def training_step(self, batch, index):
        starts.append(time.perf_counter())
        if self.global_rank == 0 and index and index % A_TURN == 0:
            take_turns()
        time.sleep(0.02)
        return super().training_step(batch, index)


def take_turns():
    """The baseline goes first, and waits for the end of our last turn before it exits."""
    turn = len(starts) // A_TURN - 1
    if OWN == "ours" or turn > 0:
        Path(OTHER).write_text("go")
    if OWN != "ours" or turn < TURNS:
        Path(OWN).read_text()


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
trainer = pl.Trainer(max_steps=A_TURN * (TURNS + 1) + 1, num_nodes=2, devices=1, strategy="ddp", **quiet)
trainer.fit(Model(), DataLoader(RandomDataset(32, 50_000), 32, shuffle=True, num_workers=2))
if trainer.is_global_zero:
    ends = range(2 * A_TURN, len(starts), A_TURN)
    report(side=OWN, seconds=sum(starts[end] - starts[end - STEPS_A_TURN] for end in ends) / (TURNS * STEPS_A_TURN))
