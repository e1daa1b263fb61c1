"""`make bench`, or `make bench ROWS="anchor hosts"`. Each ratio is a median, with the range over the rounds."""

import statistics
import sys
import tempfile
from pathlib import Path

from tests.cluster.harness import Cluster

HERE = Path(__file__).parent
ROUNDS = 5
# For the rows that are nearer to their goal than one round is to the next.
MANY_ROUNDS = 15


def show(work, pairs, goal):
    """`pairs` holds our seconds and the baseline's, for each round."""
    ratios = sorted(ours / baseline for ours, baseline in pairs)
    ours, baseline = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
    spread = f"{statistics.median(ratios):.5g} ({ratios[0]:.4g} to {ratios[-1]:.4g})"
    print(f"| {work} | {ours:,.2f} ms | {baseline:,.2f} ms | {spread} | {goal} |", flush=True)


def reports(line, script, **env):
    with tempfile.TemporaryDirectory() as folder:
        return Cluster(Path(folder)).run(line, HERE / script, env=env, timeout=1800).succeeded().reports


def pairs(line, script, **env):
    return [(report["ours"], report["baseline"]) for report in reports(line, script, **env) if "ours" in report]


def sides(rounds, field):
    return [(report["ours"][field], report["baseline"][field]) for report in rounds]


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
        rounds = reports(f"$RUN join {ranks} {MANY_ROUNDS}", "rendezvous.py")
        show(f"Rendezvous of {ranks:,} ranks", sides(rounds, "seconds"), "2")
        memory = statistics.median(ours for ours, _ in sides(rounds, "kib")) / 1024
        sockets = "{} sockets against {}".format(*sides(rounds, "sockets")[0])
        goal = "132 ms" if ranks == 2048 else "none"
        show(f"... rank 0's processor time ({memory:.1f} MiB more, {sockets})", sides(rounds, "cpu"), goal)
    rounds = reports(f"$RUN connect 512 {ROUNDS}", "rendezvous.py")
    show("Rendezvous of 512 ranks, and each rank's connection for its group", sides(rounds, "seconds"), "none")


def anchor():
    line = f"torchrun --standalone --nproc-per-node=2 --no-python $RUN {ROUNDS}"
    show("Anchor written to anchor read", pairs(line, "anchor.py"), "0.1")


def hosts():
    show("Reading a Slurm step of 65,536 hosts", pairs(f"$RUN {ROUNDS}", "hosts.py"), "0.1")


def signal():
    rounds = reports(f"$RUN signal 2048 {ROUNDS}", "rendezvous.py")
    show("A signal to one of 2,048 ranks, known to all", sides(rounds, "seconds"), "0.2 s")


def step():
    run = "srun -N2 --ntasks-per-node=1 $RUN"
    line = f"mkfifo ours off; LIGHTNING_ENVS=off {run} off ours & {run} ours off && wait $!"
    rounds = [{report["side"]: report["seconds"] for report in reports(line, "step.py")} for _ in range(MANY_ROUNDS)]
    show("A 20 ms step with shuffled data in workers", [(each["ours"], each["off"]) for each in rounds], "1.01")


def traffic():
    run = "srun -N2 --ntasks-per-node=1 $RUN"
    rates = reports(f"{run} && LIGHTNING_ENVS=off {run}", "traffic.py")
    ours, baseline = (f"{report['rate']:.2f} a second" for report in rates)
    print(f"| Requests to the store while nothing happens | {ours} | {baseline} | | none for stops |", flush=True)


def memory():
    run = "srun -N2 --ntasks-per-node=1 $RUN"
    growth = reports(f"{run} && LIGHTNING_ENVS=off {run}", "memory.py")
    ours, baseline = (f"{report['mib']:.1f} MiB, {report['keys']} keys" for report in growth)
    print(f"| Growth of rank 0 and its store, from step 10,000 to 100,000 | {ours} | {baseline} | | flat |", flush=True)


def saves():
    rounds = reports(f"for round in $(seq {ROUNDS}); do srun -n1 $RUN || exit; done", "saves.py")
    show("From the warning to a whole 500 MB checkpoint", [(r["stop"], r["plain"]) for r in rounds], "1.1")
    show("The same, against a save that is synced too", [(r["stop"], r["synced"]) for r in rounds], "none")
    first, later = ([(r["held"][number], r["copies"][number]) for r in rounds] for number in range(2))
    show("The time that a periodic save of 500 MB holds up training", later, "1.5")
    show("The same, for a fit's first save", first, "none")


def resume():
    late, early = (f"LIGHTNING_ENVS_RUN_ID=at-{batch} srun -n1 $RUN {batch}" for batch in (50_000, 2))
    line = f"for round in $(seq 0 {ROUNDS}); do {late} && {early}; done"
    times = [report["seconds"] for report in reports(line, "resume.py", LIGHTNING_ENVS_REQUEUE="off")]
    show("Resuming at batch 50,000 of an epoch", list(zip(times[::2], times[1::2], strict=True)), "1.1, plus 0.5 s")


if __name__ == "__main__":
    every = (join, imports, trainer, rendezvous, anchor, hosts, signal, traffic, step, memory, saves, resume)
    rows = {row.__name__: row for row in every}
    if unknown := set(sys.argv[1:]) - rows.keys():
        sys.exit(f"Unknown rows: {', '.join(unknown)}. Choose from {', '.join(rows)}.")
    print("| Work | Ours | Baseline | Ratio | Goal |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or rows:
        rows[name]()
