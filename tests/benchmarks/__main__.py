"""`make bench`, or `make bench ROWS="anchor hosts"`. Each ratio is a median, with the range over the rounds."""

import statistics
import sys
import tempfile
from pathlib import Path

from tests.cluster.harness import Cluster

HERE = Path(__file__).parent
ROUNDS = 5


def show(work, pairs, goal):
    """`pairs` holds our seconds and the baseline's, for each round."""
    ratios = sorted(ours / baseline for ours, baseline in pairs)
    ours, baseline = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
    spread = f"{statistics.median(ratios):.3g} ({ratios[0]:.3g} to {ratios[-1]:.3g})"
    print(f"| {work} | {ours:,.2f} ms | {baseline:,.2f} ms | {spread} | {goal} |", flush=True)


def reports(line, script, **env):
    with tempfile.TemporaryDirectory() as folder:
        return Cluster(Path(folder)).run(line, HERE / script, env=env).succeeded().reports


def pairs(line, script, **env):
    return [(report["ours"], report["baseline"]) for report in reports(line, script, **env) if "ours" in report]


def joining(line, **env):
    def seconds(mode):
        ranks = reports(line, "joining.py", LIGHTNING_ENVS=mode, **env)
        return max(rank["joined"] for rank in ranks) - max(rank["ready"] for rank in ranks)

    return [(seconds("auto"), seconds("off")) for _ in range(ROUNDS)]


def join():
    srun = "srun -N2 --ntasks-per-node=1 $RUN"
    show("Joining under srun, rank 0 three seconds late", joining(srun, LATE=3), "0.1")
    show("Joining under srun, all on time", joining(srun), "20 ms more")
    mpirun = "mpirun.openmpi -H gpu08,gpu09 -n 2 --bind-to none $RUN"
    with_mpi4py = {"COUNT_BUILDING": 1, "MPI4PY_LIBMPI": "libmpi.so.40"}
    show("Joining under mpirun, against mpi4py", joining(mpirun, **with_mpi4py), "below 1")


def imports():
    line = f"for round in $(seq {ROUNDS}); do $RUN; done"
    show("Our share of `import torch`", pairs(line, "importing.py", TORCH_DEVICE_BACKEND_AUTOLOAD=0), "0.005")


def trainer():
    show("Building a Trainer with no launcher", pairs("$RUN repeatedly", "building.py"), "1.01")
    line = f"for round in $(seq {ROUNDS}); do $RUN; LIGHTNING_ENVS=off $RUN; done"
    firsts = [report["first"] for report in reports(line, "building.py")]
    show("The same, for a process's first Trainer", list(zip(firsts[::2], firsts[1::2], strict=True)), "none")


def rendezvous():
    for ranks in (8, 64, 512, 2048):
        rounds = reports(f"$RUN {ranks} {ROUNDS}", "rendezvous.py")
        memory = statistics.median(report["ours"]["kib"] for report in rounds) / 1024
        for work, field, goal in [
            (f"Rendezvous of {ranks:,} ranks", "seconds", "2"),
            (f"... rank 0's processor time (its memory grows by {memory:.1f} MiB)", "cpu", "none"),
        ]:
            show(work, [(report["ours"][field], report["baseline"][field]) for report in rounds], goal)


def anchor():
    line = f"torchrun --standalone --nproc-per-node=2 --no-python $RUN {ROUNDS}"
    show("Anchor written to anchor read", pairs(line, "anchor.py"), "0.1")


def hosts():
    show("Reading a Slurm step of 65,536 hosts", pairs(f"$RUN {ROUNDS}", "hosts.py"), "0.1")


def agreement():
    rounds = reports(f"srun -N2 -n2 $RUN {ROUNDS}", "agreement.py")
    show("A 50 ms step, ready for pre-emption or not", [(r["ours"], r["baseline"]) for r in rounds], "1.01")
    show("The agreement's own time, against that step", [(r["own"], r["baseline"]) for r in rounds], "0.01")


if __name__ == "__main__":
    rows = {row.__name__: row for row in (join, imports, trainer, rendezvous, anchor, hosts, agreement)}
    if unknown := set(sys.argv[1:]) - rows.keys():
        sys.exit(f"Unknown rows: {', '.join(unknown)}. Choose from {', '.join(rows)}.")
    print("| Work | Ours | Baseline | Ratio | Goal |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or rows:
        rows[name]()
