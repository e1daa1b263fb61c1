"""Launches that users really type, and the judge of whether each made one correct job."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field

from tests.cluster.harness import Hang

SAMPLES = 24
# One full-batch SGD step from zero.
WEIGHT = 1e-3 * 6 * sum(x * x for x in range(SAMPLES)) / SAMPLES


@dataclass
class Case:
    line: str
    # The processes expected: in the one job, or in each of several.
    size: int | None = None
    jobs: dict | None = None
    # The arguments that the script passes, and those that stock Lightning must be told besides.
    trainer: dict = field(default_factory=dict)
    told: dict = field(default_factory=dict)
    env: dict = field(default_factory=dict)
    cluster: dict = field(default_factory=dict)
    # A pattern for the error that must end the launch.
    refuses: str | None = None
    any_rank_zero: bool = False


def fault(case, cluster, *, stock=False, timeout=180):
    """Run the launch, and return what was wrong with it, or None."""
    env = {"TRAINER": json.dumps({**(case.told if stock else {}), **case.trainer}), **case.env}
    if stock:
        env["LIGHTNING_ENVS"] = "off"
    try:
        result = cluster.run(case.line, "train.py", env=env, timeout=timeout, **case.cluster)
    except Hang as hang:
        return f"hang: {hang}"
    if case.refuses:
        errors = re.findall(r"\w*Error: .*(?:\n(?!srun:|.*(?:Traceback|File \")).*){0,3}", result.output)
        if result.code and any(re.search(case.refuses, error) for error in errors):
            return None
        return f"{'error' if result.code else 'silently wrong'}: no refusal about {case.refuses}\n{result.output}"
    if result.code:
        return f"error: exit status {result.code}\n{result.output}"
    for job, size in (case.jobs or {"job": case.size}).items():
        if problem := _fault_in_job([r for r in result.reports if r["job"] == job], size, case.any_rank_zero):
            return f"silently wrong: {problem}\n{result.output}"
    return None


def _fault_in_job(reports, size, any_rank_zero):
    places = sorted((r["rank"], r["world_size"]) for r in reports)
    if places != [(rank, size) for rank in range(size)]:
        return f"not one job of {size}: (rank, size) = {places}"
    seen = sorted(x for r in reports for x in r["seen"])
    if seen != list(range(SAMPLES)):
        return f"{len(seen)} samples trained, {len(set(seen))} distinct, of {SAMPLES}"
    if any(abs(r["weight"] - WEIGHT) > 1e-9 for r in reports):
        return "the weight differs from a single process's"
    hosts = defaultdict(list)
    for r in reports:
        hosts[r["host"]].append(r)
    if any(sorted(r["local_rank"] for r in on_host) != list(range(len(on_host))) for on_host in hosts.values()):
        return "the local ranks do not count from 0 on each host"
    if sorted(n for on_host in hosts.values() for n in {r["node_rank"] for r in on_host}) != list(range(len(hosts))):
        return "the node ranks are not one for each host"
    for moment in () if any_rank_zero else ("early_rank_zero", "late_rank_zero"):
        if (ranks := sorted(r["rank"] for r in reports if r[moment])) != [0]:
            return f"ranks {ranks} were {moment}"
    return None


# The everyday launches, which `make launch-table` also runs with stock Lightning.
ORDINARY = {
    "plain-python": Case("$RUN", size=1),
    "plain-two-devices": Case("$RUN", trainer={"devices": 2}, size=2),
    "slurm-tasks-per-node": Case("srun -N2 --ntasks-per-node=2 $RUN", told={"devices": 2, "num_nodes": 2}, size=4),
    "slurm-explicit-plugin": Case(
        "srun -N2 --ntasks-per-node=1 $RUN", size=2, env={"PLUGIN": "SlurmNodelistEnvironment"}
    ),
    "slurm-ntasks": Case("srun -N2 -n2 $RUN", told={"devices": 1, "num_nodes": 2}, size=2),
    "slurm-uneven": Case("srun -N2 -n3 $RUN", told={"devices": 2, "num_nodes": 2}, size=3),
    "slurm-through-bash": Case(
        "srun -N2 --ntasks-per-node=1 bash -c $RUN", told={"devices": 1, "num_nodes": 2}, size=2
    ),
    "slurm-step-on-later-nodes": Case(
        "salloc -J sweep -N3 --ntasks-per-node=1 srun -N2 -n2 -w gpu09,gpu10 $RUN",
        told={"devices": 1, "num_nodes": 2},
        size=2,
    ),
    "slurm-two-steps-at-once": Case(
        "salloc -J sweep -N1 --ntasks-per-node=2 -c2 bash -c 'JOB=a srun --overlap $RUN & JOB=b srun "
        "--overlap $RUN && wait $!'",
        told={"devices": 2},
        jobs={"a": 2, "b": 2},
    ),
    "slurm-heterogeneous": Case(
        "srun -N1 --ntasks-per-node=1 $RUN : -N1 --ntasks-per-node=1 $RUN", told={"devices": 1, "num_nodes": 2}, size=2
    ),
    "slurm-batch-without-srun": Case(
        "sbatch-wait -J train -N1 --ntasks-per-node=2 --wrap $RUN", trainer={"devices": 2}, size=2
    ),
    "slurm-batch-forgot-srun": Case(
        "sbatch-wait -J train -N2 --ntasks-per-node=1 --wrap $RUN",
        trainer={"devices": 1, "num_nodes": 2},
        refuses="srun",
    ),
    "slurm-one-task-a-node": Case(
        "srun -N2 --ntasks-per-node=1 $RUN", trainer={"devices": 2}, told={"num_nodes": 2}, size=4
    ),
    "slurm-contradicted": Case(
        "srun -N2 --ntasks-per-node=1 $RUN", trainer={"devices": 1, "num_nodes": 3}, refuses="num_nodes"
    ),
    "slurm-names-do-not-resolve": Case(
        "srun -N2 --ntasks-per-node=1 $RUN", cluster={"ALIASES": "1"}, told={"devices": 1, "num_nodes": 2}, size=2
    ),
    "slurm-own-name-is-loopback": Case(
        "srun -N2 --ntasks-per-node=1 $RUN", cluster={"SELF_LOOPBACK": "1"}, told={"devices": 1, "num_nodes": 2}, size=2
    ),
    "slurm-rank-zero-elsewhere": Case(
        'printf "gpu10\\ngpu08\\ngpu10\\n" >hosts; SLURM_HOSTFILE=hosts srun -n3 -m arbitrary $RUN',
        told={"devices": 2, "num_nodes": 2},
        size=3,
    ),
    "slurm-terminal-shell": Case(
        'script -qec "srun -J dev -N1 --ntasks-per-node=1 --pty $RUN" /dev/null', trainer={"devices": 2}, size=2
    ),
    "slurm-independent-tasks": Case(
        "LIGHTNING_ENVS=independent srun -N1 -n2 -J sweep bash -c 'JOB=task$SLURM_PROCID $RUN'",
        trainer={"devices": 1},
        jobs={"task0": 1, "task1": 1},
    ),
    "slurm-single-device-tasks": Case(
        "srun -N1 --ntasks-per-node=2 -J sweep bash -c 'JOB=task$SLURM_PROCID $RUN'",
        trainer={"devices": 1},
        jobs={"task0": 1, "task1": 1},
        any_rank_zero=True,
    ),
    "slurm-sweep-is-not-merged": Case(
        "srun -N1 --ntasks-per-node=2 -J sweep bash -c '$RUN --lr=0.$SLURM_PROCID'", refuses="independent"
    ),
    "slurm-unified-fabric": Case(
        "srun -N2 --ntasks-per-node=1 $RUN",
        told={"devices": 1, "num_nodes": 2},
        size=2,
        env={"NAMESPACE": "lightning.pytorch", "API": "fabric"},
    ),
    "openmpi-one-host": Case("mpirun.openmpi -n 2 --oversubscribe --bind-to none $RUN", told={"devices": 2}, size=2),
    "openmpi-from-login": Case(
        "mpirun.openmpi -H gpu10:2,gpu08:2 -n 4 --bind-to none $RUN", told={"devices": 2, "num_nodes": 2}, size=4
    ),
    "openmpi-uneven-by-node": Case(
        "mpirun.openmpi -H gpu08:2,gpu09:1 -n 3 --map-by node --bind-to none $RUN",
        told={"devices": 2, "num_nodes": 2},
        size=3,
    ),
    "openmpi-inside-slurm": Case(
        'sbatch-wait -J train -N2 --ntasks-per-node=2 --wrap "mpirun.openmpi --bind-to none $RUN"',
        told={"devices": 2, "num_nodes": 2},
        size=4,
    ),
    "openmpi-two-trainers": Case(
        "mpirun.openmpi -H gpu08,gpu09 -n 2 --bind-to none $RUN",
        told={"devices": 1, "num_nodes": 2},
        size=2,
        env={"RUNS": "2", "NAMESPACE": "lightning.pytorch"},
    ),
    "torchrun-standalone": Case(
        "torchrun --standalone --nproc-per-node=2 --no-python $RUN", told={"devices": 2}, size=2
    ),
    "torchrun-inside-srun": Case(
        "srun -N2 -n2 torchrun --nnodes=2 --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=gpu08:29400 "
        "--no-python $RUN",
        told={"devices": 2, "num_nodes": 2},
        size=4,
    ),
    "torchrun-with-slurm-plugin": Case(
        "srun -N1 -n1 torchrun --standalone --nproc-per-node=2 --no-python $RUN",
        size=2,
        env={"PLUGIN": "SlurmNodelistEnvironment"},
    ),
    "torchrun-uneven": Case(
        't="torchrun --nnodes=2 --master-addr=gpu08 --no-python"\nssh gpu09 $t --node-rank=1 '
        "--nproc-per-node=1 $RUN & ssh gpu08 $t --node-rank=0 --nproc-per-node=2 $RUN && wait $!",
        told={"devices": 2, "num_nodes": 2},
        size=3,
    ),
    "bagua-one-host": Case("$BAGUA --nproc_per_node=2 --no_python $RUN", told={"devices": 2}, size=2),
    "bagua-inside-srun": Case(
        "srun -J train -N2 --ntasks-per-node=1 bash -c '$BAGUA --nnodes=2 --node_rank=$SLURM_NODEID "
        "--master_addr=gpu08 --nproc_per_node=2 --no_python $RUN'",
        told={"devices": 2, "num_nodes": 2},
        size=4,
    ),
    "variables-set-by-hand": Case(
        'v="MASTER_ADDR=gpu09 MASTER_PORT=29500 WORLD_SIZE=2 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1"\nssh gpu08 $v '
        "RANK=1 $RUN & ssh gpu09 $v RANK=0 $RUN && wait $!",
        told={"devices": 1, "num_nodes": 2},
        size=2,
    ),
    "variables-one-rank-a-pod": Case(
        'v="MASTER_ADDR=gpu08 MASTER_PORT=23456 WORLD_SIZE=2"\nssh gpu09 $v RANK=1 $RUN & ssh gpu08 $v RANK=0 '
        "$RUN && wait $!",
        trainer={"devices": 2},
        told={"num_nodes": 2},
        size=4,
    ),
    "hydra-two-hosts": Case(
        "mpiexec.hydra -hosts gpu09,gpu08 -ppn 1 -n 2 $RUN", told={"devices": 1, "num_nodes": 2}, size=2
    ),
    "hydra-inside-slurm": Case(
        'sbatch-wait -J train -N2 --ntasks-per-node=2 --wrap "mpiexec.hydra $RUN"',
        told={"devices": 2, "num_nodes": 2},
        size=4,
    ),
}

_RECIPE = "MASTER_ADDR=gpu08 MASTER_PORT=29500"
UNUSUAL = {
    "slurm-cyclic": Case("srun -N2 -n3 -m cyclic $RUN", size=3),
    "slurm-heterogeneous-uneven": Case("srun -N1 -n1 -w gpu10 $RUN : -N1 -n2 -w gpu08 $RUN", size=3),
    "slurm-stale-variables": Case("RANK=0 LOCAL_RANK=0 NODE_RANK=0 WORLD_SIZE=2 srun -N2 -n2 $RUN", size=2),
    "slurm-blank-variables": Case("RANK= LOCAL_RANK=' ' MASTER_ADDR= MASTER_PORT= srun -N2 -n2 $RUN", size=2),
    "slurm-given-port-rank-zero-elsewhere": Case(
        'printf "gpu10\\ngpu08\\n" >hosts; MASTER_PORT=12345 SLURM_HOSTFILE=hosts srun -n2 -m arbitrary $RUN', size=2
    ),
    "slurm-step-from-a-terminal": Case(
        """script -qec "srun -J dev -N1 -n2 --pty bash -c """
        """'[ \\$SLURM_PROCID = 1 ] || srun --overlap -n2 $RUN'" /dev/null""",
        size=2,
    ),
    "slurm-two-programs-in-one-step": Case("srun -N2 -n2 bash -c 'JOB=a $RUN && JOB=b $RUN'", jobs={"a": 2, "b": 2}),
    "slurm-one-task-ddp": Case("srun -n1 $RUN", trainer={"devices": 1, "strategy": "ddp"}, size=1),
    "slurm-siblings-two-trainers": Case(
        "srun -N2 -n2 $RUN", trainer={"devices": 2}, env={"RUNS": "2"}, cluster={"SELF_LOOPBACK": "1"}, size=4
    ),
    "slurm-fabric-siblings": Case("srun -N2 -n2 $RUN", trainer={"devices": 2}, env={"API": "fabric"}, size=4),
    "slurm-spawn": Case("srun -N1 -n2 $RUN", trainer={"strategy": "ddp_spawn"}, refuses="ddp_spawn"),
    "slurm-sweep-of-hyperparameters": Case("srun -n2 bash -c 'LR=0.$SLURM_PROCID $RUN'", refuses="independent"),
    "slurm-named-strategy-merges": Case(
        "srun -n2 bash -c '$RUN --id=$SLURM_PROCID'", trainer={"strategy": "ddp"}, size=2
    ),
    "openmpi-address-on-one-host-only": Case(
        "ssh gpu08 OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 MASTER_ADDR=gpu08 MASTER_PORT=12345 "
        "mpirun.openmpi -H gpu08,gpu09 -n 2 --bind-to none $RUN",
        size=2,
    ),
    "openmpi-one-task-a-node": Case(
        "mpirun.openmpi -H gpu09,gpu08 -n 2 --bind-to none $RUN",
        trainer={"devices": 2},
        cluster={"SELF_LOOPBACK": "1"},
        size=4,
    ),
    "hydra-one-host": Case("mpiexec.hydra -n 2 $RUN", size=2),
    "hydra-port-mode": Case("mpiexec.hydra -pmi-port -hosts gpu08,gpu09 -n 3 $RUN", size=3),
    "hydra-own-name-is-loopback": Case(
        "mpiexec.hydra -hosts gpu09,gpu08 -n 2 $RUN", cluster={"SELF_LOOPBACK": "1"}, size=2
    ),
    "torchrun-virtual-local-rank": Case(
        "torchrun --standalone --nproc-per-node=2 --virtual-local-rank --no-python $RUN", size=2
    ),
    "variables-without-local-size": Case(
        f'v="{_RECIPE} WORLD_SIZE=3"; ssh gpu09 $v RANK=2 LOCAL_RANK=0 $RUN & ssh gpu08 $v RANK=1 LOCAL_RANK=1 $RUN & '
        "ssh gpu08 $v RANK=0 LOCAL_RANK=0 $RUN && wait",
        size=3,
    ),
    "lightning-recipe": Case(
        f"ssh gpu09 {_RECIPE} NODE_RANK=1 $RUN & ssh gpu08 {_RECIPE} NODE_RANK=0 $RUN && wait $!",
        trainer={"devices": 2, "num_nodes": 2},
        size=4,
    ),
    "unknown-launcher-inside-srun": Case(
        """srun -n1 python -c 'import os, subprocess, sys, torch
job = dict(os.environ, MASTER_ADDR="localhost", MASTER_PORT="29500", WORLD_SIZE="2", LOCAL_SIZE="2")
ranks = [subprocess.Popen(sys.argv[1], env=dict(job, RANK=rank, LOCAL_RANK=rank)) for rank in "01"]
sys.exit(any(rank.wait() for rank in ranks))' $RUN""",
        size=2,
    ),
    "plugin-on-a-laptop": Case("$RUN", trainer={"devices": 2}, env={"PLUGIN": "SlurmNodelistEnvironment"}, size=2),
    "plugin-with-hook-off": Case(
        "srun -N2 -n2 $RUN",
        trainer={"num_nodes": 2},
        env={"PLUGIN": "SlurmNodelistEnvironment", "LIGHTNING_ENVS": "off"},
        size=2,
    ),
    "salloc-names-the-job-itself": Case("salloc -N1 -n2 srun $RUN", told={"devices": 2}, size=2),
    "container-started-from-a-terminal": Case(
        "SLURM_PTY_PORT=40001 srun -N2 -n2 unshare --pid --fork --mount-proc $RUN", told={"num_nodes": 2}, size=2
    ),
    "submitted-from-a-step": Case(
        "srun -N1 -n2 bash -c '[[ $SLURM_PROCID == 1 ]] || sbatch-wait -N1 -n1 -w gpu09 --wrap $RUN'", size=1
    ),
}
