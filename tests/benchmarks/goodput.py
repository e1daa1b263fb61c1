"""`make goodput SEED=0 SAVE_EVERY=60`: one training under one schedule of faults, with and without the package."""

import itertools
import json
import random
import sys
import tempfile
from pathlib import Path

from tests.cluster.harness import Cluster

KINDS = ("warning", "kill", "hang")
# Both in seconds.
SAVE_EVERY, HANG_LIMIT = int(sys.argv[2]), 10
# About eight intervals.
STEPS = 160 * SAVE_EVERY
STOCK = {"LIGHTNING_ENVS": "off", "SAVE_EVERY": SAVE_EVERY, "HANG_LIMIT": HANG_LIMIT}
OURS = {
    "LIGHTNING_ENVS_SAVE_EVERY": f"{SAVE_EVERY}s",
    "LIGHTNING_ENVS_STALL": f"{HANG_LIMIT}s",
    "LIGHTNING_ENVS_ON_STALL": "restart",
}
SIDES = {"Stock Lightning": STOCK, "Stock, from its newest file": {**STOCK, "NEWEST": 1}, "With the package": OURS}
# After a kill, or stock's timeout, only the batch script is left to ask for the requeue.
BATCH_SCRIPT = "srun --kill-on-bad-exit $RUN || scontrol requeue \\$SLURM_JOB_ID"
LINE = f'sbatch-requeued -N2 --ntasks-per-node=1 --signal=USR1@120 --wrap "{BATCH_SCRIPT}"'


def schedule(seed):
    """Two faults of each kind, one in each sixth of the run."""
    chance = random.Random(seed)
    kinds = chance.sample(KINDS * 2, 6)
    part = STEPS // len(kinds)
    return [(n * part + chance.randrange(20, part - 20), kind, chance.randrange(2)) for n, kind in enumerate(kinds)]


def train(env, faults):
    env = {**env, "STEPS": STEPS, "FAULTS": json.dumps(faults)}
    with tempfile.TemporaryDirectory() as folder:
        result = Cluster(Path(folder)).run(LINE, Path(__file__).with_name("interrupted.py"), env=env, timeout=STEPS / 3)
    events = result.succeeded().reports
    assert (sum("fault" in event for event in events), events[-1]["step"]) == (len(faults), STEPS), result.output
    return events


def seconds(events):
    return events[-1]["time"] - events[0]["time"]


def costs(events, kind):
    """The mean seconds from a fault until training begins again, and the mean number of steps done twice."""
    pairs = [(fault, start) for fault, start in itertools.pairwise(events) if fault.get("fault") == kind]
    outage = sum(start["time"] - fault["time"] for fault, start in pairs) / len(pairs)
    repeated = sum(max(0, fault["step"] - start["began"]) for fault, start in pairs) / len(pairs)
    return f"{outage:.1f} s, {repeated:.0f} steps"


if __name__ == "__main__":
    faults = schedule(int(sys.argv[1]))
    unbroken = train(STOCK, [])
    print(f"Unbroken: {seconds(unbroken):.0f} s. Faults, as step, kind and rank: {faults}\n")
    print(f"| | Time lost | Goodput | Weights | {' | '.join(f'A {kind}' for kind in KINDS)} |\n{'|---' * 7}|")
    for name, env in SIDES.items():
        events = train(env, faults)
        lost, goodput = seconds(events) - seconds(unbroken), seconds(unbroken) / seconds(events)
        weights = "equal" if events[-1]["weights"] == unbroken[-1]["weights"] else "different"
        each = " | ".join(costs(events, kind) for kind in KINDS)
        print(f"| {name} | {lost:.0f} s | {goodput:.0%} | {weights} | {each} |", flush=True)
