"""Build Trainers with no launcher: one, or many with the switch flipped between them."""

import logging
import os
import statistics
import sys
from time import perf_counter

import pytorch_lightning as pl
from reporting import report

logging.disable()
# Or stock detection starts MPI, which would dwarf all else.
sys.modules["lightning_fabric.plugins.environments.mpi"]._MPI4PY_AVAILABLE = False


def build():
    start = perf_counter()
    pl.Trainer()
    return perf_counter() - start


report(first=build())
for _ in range(15 if "repeatedly" in sys.argv else 0):
    times = {"auto": [], "off": []}
    for mode in ["auto", "off", "off", "auto"] * 50:
        os.environ["LIGHTNING_ENVS"] = mode
        times[mode].append(build())
    report(ours=statistics.median(times["auto"]), baseline=statistics.median(times["off"]))
