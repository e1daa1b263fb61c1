"""One value for all ranks, under the real launchers."""

import pytest

from tests.launches.test_training import require_torchrun_option

SHARE = """
import os, secrets, sys, time
import lightning_envs as envs
from reporting import report

launch = envs.current()
if launch.rank == 0:
    time.sleep(float(os.environ.get("LATE", 0)))

def make():
    report(made=True, rank=launch.rank)
    return secrets.token_hex(8)

report(
    rank=launch.rank,
    value=envs.share("value", make),
    node=envs.share("value", lambda: os.uname().nodename, scope="node"),
    large=len(envs.share("large", lambda: "\\\\" * (2**19 - 1))),
    kept=envs.share("kept", lambda: envs.run_id() + secrets.token_hex(8), keep_in="state"),
    run=envs.run_id(),
)
"""
BAGUA = "$BAGUA --nnodes=2 --master_addr=gpu08 --no_python --node_rank"


def results(result):
    return [report for report in result.reports if "value" in report]


def distinct(reports, field):
    return len({report[field] for report in reports})


@pytest.mark.parametrize(
    ("line", "size"),
    [
        pytest.param("srun -N2 -n3 $RUN", 3, id="srun"),
        pytest.param("mpirun.openmpi -H gpu09:2,gpu08:1 -n 3 --map-by node $RUN", 3, id="openmpi"),
        pytest.param("mpiexec.hydra -hosts gpu09,gpu08 -n 3 $RUN", 3, id="mpich"),
        pytest.param(f"ssh gpu09 {BAGUA}=1 $RUN & ssh gpu08 {BAGUA}=0 $RUN && wait $!", 2, id="bagua"),
    ],
)
def test_all_ranks_agree(cluster, line, size):
    result = cluster.run(line, SHARE).succeeded()
    reports = results(result)
    assert [report["rank"] for report in result.reports if "made" in report] == [0]
    assert (len(reports), *(distinct(reports, field) for field in ("value", "kept", "run"))) == (size, 1, 1, 1)
    assert all((report["node"], report["large"]) == (report["host"], 2**19 - 1) for report in reports)


@pytest.mark.slow
def test_three_torchrun_nodes_restart_with_rank_zero_late(cluster):
    script = f"""{SHARE}
import torch, torch.distributed as dist
envs.init_process_group()
if launch.rank == 1 and not os.path.exists("failed-twice"):
    open("failed-twice" if os.path.exists("failed") else "failed", "w")
    os._exit(1)
dist.barrier()
"""
    torchrun = "torchrun --nnodes=3 --max-restarts=9 --rdzv-backend=c10d --rdzv-endpoint=gpu08:29400 --no-python"
    result = cluster.run(f"srun -N3 -n3 env -u SLURM_JOB_ID {torchrun} $RUN", script, env={"LATE": 3}, timeout=300)
    reports = results(result.succeeded())
    attempts = [reports[start : start + 3] for start in range(0, len(reports), 3)]
    assert [distinct(attempt, "value") for attempt in attempts] == [1, 1, 1]
    assert [distinct(reports, field) for field in ("value", "kept", "run")] == [3, 1, 1]


@pytest.mark.slow
def test_a_real_requeue(cluster):
    (cluster.folder / "batch").write_text(
        "#!/bin/bash\n"
        '[ -n "$SLURM_RESTART_COUNT" ] || JOB=skipped srun $RUN --prepare\n'
        "srun $RUN\n"
        '[ -n "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; sleep 20; }\n'
    )
    reports = results(cluster.run("sbatch-requeued -N2 -n2 batch", SHARE).succeeded())
    assert distinct(reports, "run") == 2
    reports = [report for report in reports if report["job"] != "skipped"]
    assert (len(reports), *(distinct(reports, field) for field in ("value", "kept", "run"))) == (4, 2, 1, 1)


@pytest.mark.parametrize(("make", "message"), [("1 / 0", "division by zero"), ("object()", "is not JSON")])
def test_if_make_fails_all_ranks_fail(cluster, make, message):
    script = f"""
import lightning_envs as envs
from reporting import report
try:
    envs.share("a", lambda: {make})
except Exception as error:
    report(rank=envs.current().rank, error=str(error), next=envs.share("b", lambda: 2))
"""
    result = cluster.run("srun -N2 -n2 $RUN", script).succeeded()
    assert [message in error for error in result.by_rank("error")] == [True, True]
    assert result.by_rank("next") == [2, 2]


SIBLINGS = """
import os, secrets
import pytorch_lightning as pl, torch
from torch.utils.data import DataLoader, IterableDataset
import lightning_envs as envs
from reporting import report

early = envs.share("early", secrets.token_hex) if "RECIPE" not in os.environ else None
first_pair = envs.rank_and_world_size() if int(os.environ.get("LOCAL_RANK", 0)) else None

class Numbers(IterableDataset):
    def __iter__(self):
        index, count = envs.shard()
        report(rank=envs.rank_and_world_size()[0], samples=list(range(index, 48, count)), early=early)
        return iter(range(index, 48, count))

class Model(pl.LightningModule):
    def predict_step(self, batch):
        pass

if __name__ == "__main__":
    trainer = pl.Trainer(logger=False, enable_progress_bar=False, **eval(os.environ["TRAINER"]))
    model = Model()
    model.weight = torch.nn.Parameter(torch.zeros(1))
    workers = {"num_workers": int(os.environ.get("WORKERS", 1)), "multiprocessing_context": os.environ["START"]}
    trainer.predict(model, DataLoader(Numbers(), **workers))
    assert first_pair in (None, (trainer.global_rank, trainer.world_size))
    report(rank=trainer.global_rank, early=early, late=envs.share("late", secrets.token_hex), run=envs.run_id())
"""
RECIPE = "MASTER_ADDR=gpu08 MASTER_PORT=29500 RECIPE=1"
# A bare Trainer would predict everything on each rank.
DDP = {"strategy": "ddp"}


@pytest.mark.parametrize(
    ("line", "size", "env"),
    [
        pytest.param("srun -N2 -n3 $RUN", 3, {"TRAINER": DDP, "START": "fork", "WORKERS": 2}, id="uneven-fork"),
        pytest.param(
            "srun -N2 -n3 $RUN", 3, {"TRAINER": DDP, "START": "spawn"}, id="uneven-spawn", marks=pytest.mark.slow
        ),
        pytest.param(
            "srun -N2 -n2 $RUN",
            4,
            {"TRAINER": {**DDP, "devices": 2}, "START": "spawn"},
            id="siblings",
            marks=pytest.mark.slow,
        ),
        pytest.param("$RUN", 2, {"TRAINER": {"devices": 2}, "START": "spawn"}, id="no-launcher"),
        pytest.param(
            f"ssh gpu09 {RECIPE} NODE_RANK=1 $RUN & ssh gpu08 {RECIPE} NODE_RANK=0 $RUN && wait $!",
            4,
            {"TRAINER": {"devices": 2, "num_nodes": 2}, "START": "fork"},
            id="recipe",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_children_and_workers_get_the_values_and_every_sample_once(cluster, line, size, env):
    reports = cluster.run(line, SIBLINGS, env=env, timeout=300).succeeded().reports
    assert sorted(sample for report in reports for sample in report.get("samples", [])) == list(range(48))
    ranks = [report for report in reports if "late" in report]
    assert (len(ranks), distinct(reports, "early"), distinct(ranks, "late"), distinct(ranks, "run")) == (size, 1, 1, 1)


ANCHOR = """
import os, time
import lightning_envs as envs
from reporting import report

attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
os.chdir("/")
environment = envs.TorchElasticAnchorEnvironment()
if environment.local_rank() == 0:
    time.sleep(1)
environment.create_anchor(f"attempt {attempt} by rank {environment.global_rank()}")
report(rank=environment.global_rank(), attempt=attempt, value=environment.read_anchor(timeout=60), run=envs.run_id())
envs.share("all have reported", int)
raise SystemExit(attempt == 0)
"""


@pytest.mark.parametrize(
    "options", ["--log-dir logs", pytest.param("--log-dir /dev/null --virtual-local-rank", marks=pytest.mark.slow)]
)
def test_the_anchor_is_fresh_after_a_restart(cluster, options):
    if "virtual" in options:
        require_torchrun_option("--virtual-local-rank")
    line = f"torchrun --standalone --nproc-per-node=2 --max-restarts=1 {options} --no-python $RUN"
    reports = cluster.run(line, ANCHOR).succeeded().reports
    assert [report["value"] for report in reports] == [f"attempt {attempt} by rank 0" for attempt in (0, 0, 1, 1)]
    assert distinct(reports, "run") == 1


PLAIN = """
import os, random, sys
import numpy, torch, torch.distributed as dist
import lightning_envs as envs
from reporting import report

before = envs.current()
launch = envs.init_process_group(quiet=True, seed=7)
assert launch == before == envs.current() == envs.init_process_group(quiet=True)
print(f"quiet {launch.rank}.")
print(f"forced {launch.rank}.", force=True)
names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT".split()
draws = [random.random(), numpy.random.rand(), torch.rand(1).item()]
dist.destroy_process_group()
envs.init_process_group(seed=7)
assert draws == [random.random(), numpy.random.rand(), torch.rand(1).item()]
total = torch.ones(1)
dist.all_reduce(total)
assert "lightning_fabric" not in sys.modules
report(rank=launch.rank, exported=[os.environ[name] for name in names], draws=draws, total=total.item())
"""


@pytest.mark.core
def test_init_process_group(cluster):
    result = cluster.run("srun -N2 -n3 $RUN", PLAIN).succeeded()
    port = result.reports[0]["exported"][-1]
    assert result.by_rank("exported") == [[*place, "gpu08", port] for place in ("0302", "1312", "2301")]
    assert result.by_rank("total") == [3, 3, 3]
    assert len({draw for draws in result.by_rank("draws") for draw in draws}) == 9
    assert (result.stdout.count("quiet"), result.stdout.count("quiet 0."), result.stdout.count("forced")) == (1, 1, 3)


def test_init_process_group_with_no_launcher(cluster):
    result = cluster.run("$RUN & $RUN && wait $!", PLAIN).succeeded()
    assert [report["exported"][:5] for report in result.reports] == [[*"0101", "127.0.0.1"]] * 2
