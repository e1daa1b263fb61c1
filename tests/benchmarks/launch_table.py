"""`make launch-table`: the everyday launches, with stock Lightning and with this package."""

import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from tests.cluster.harness import TESTS, Cluster
from tests.launches.cases import ORDINARY, fault

HANG_SECONDS = 35


def verdict(case, *, stock):
    with tempfile.TemporaryDirectory() as folder:
        # Both sides run as after a plain install, which has no mpi4py.
        Path(folder, "mpi4py.py").write_text("raise ImportError")
        case = replace(case, env={**case.env, "PYTHONPATH": f"{TESTS / 'scripts'}:{folder}"})
        return (fault(case, Cluster(Path(folder)), stock=stock, timeout=HANG_SECONDS) or "right").partition(":")[0]


if __name__ == "__main__":
    stock, ours = Counter(), Counter()
    print("| Launch | Stock, told `devices` and `num_nodes` | With lightning-envs |\n|---|---|---|")
    for name, case in ORDINARY.items():
        # Stock Lightning has neither our classes and switch nor our refusals.
        if case.refuses is None and "PLUGIN" not in case.env and "LIGHTNING_ENVS" not in case.line:
            verdicts = verdict(case, stock=True), verdict(case, stock=False)
            stock[verdicts[0]] += 1
            ours[verdicts[1]] += 1
            print(f"| {name} | {' | '.join(verdicts)} |", flush=True)
    print(f"\nOf {ours.total()} launches, stock: {dict(stock)}; with lightning-envs: {dict(ours)}")
