"""Two torchrun workers: one writes the time after a random pause, and the other notes how late it reads it."""

import random
import statistics
import sys
import time
from pathlib import Path

from reporting import report

import lightning_envs

environment = lightning_envs.TorchElasticAnchorEnvironment()
pauses = random.Random(0)


def write_file(value, name):
    Path(f"{name}.new").write_text(str(value))
    Path(f"{name}.new").rename(name)


def poll_file(name):
    while not Path(name).exists():
        time.sleep(0.25)
    return float(Path(name).read_text())


def delay(name, write, read):
    lightning_envs.share(name, int)
    if environment.local_rank() == 0:
        time.sleep(pauses.uniform(0.1, 0.6))
        write(time.monotonic(), name)
    written = read(name)
    return time.monotonic() - written


for number in range(int(sys.argv[1])):
    ours = [delay(f"ours-{number}-{i}", environment.create_anchor, environment.read_anchor) for i in range(6)]
    baseline = [delay(f"polled-{number}-{i}", write_file, poll_file) for i in range(6)]
    if environment.local_rank() == 1:
        report(ours=statistics.mean(ours), baseline=statistics.mean(baseline))
