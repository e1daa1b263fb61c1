"""Real NCCL. These need no cluster; they use two GPUs if there are two."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.cluster.harness import ROOT, TESTS
from tests.gpu.hosts import NEEDS_A_GPU, on_two_hosts
from tests.launches.cases import WEIGHT
from tests.unit.environs import batch, srun

pytestmark = NEEDS_A_GPU
GPUS = min(torch.cuda.device_count(), 2)
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
TRAIN = TESTS / "scripts/train.py"


@pytest.fixture
def start(tmp_path):
    def start(*command, **variables):
        paths = os.pathsep.join([str(TESTS / "scripts"), os.environ.get("PYTHONPATH", "")])
        env = {**os.environ, "REPORTS": str(tmp_path / "reports"), "PYTHONPATH": paths, **variables}
        return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return start


def finish(process, succeeds=True):
    try:
        stdout, stderr = process.communicate(timeout=180)
    finally:
        process.kill()
    assert (process.returncode == 0) == succeeds, stderr
    return stdout, stderr


def reports():
    with open("reports") as lines:
        return [json.loads(line) for line in lines]


def test_a_trainer_trains_over_nccl(start):
    _, log = finish(
        start(*TORCHRUN, f"--nproc-per-node={GPUS}", TRAIN, TRAINER=json.dumps({"strategy": "ddp", "devices": GPUS}))
    )
    assert "distributed_backend=nccl" in log
    assert [report["weight"] for report in reports()] == pytest.approx([WEIGHT] * GPUS)


def test_a_bare_trainer_is_one_job_on_two_hosts():
    done = on_two_hosts([TRAIN], ".", {**os.environ, "REPORTS": "reports"})
    assert (done.returncode, "distributed_backend=nccl" in done.stderr) == (0, True), done.stderr
    assert [report["weight"] for report in reports()] == pytest.approx([WEIGHT] * 2)


def test_doctor_on_two_hosts():
    done = on_two_hosts(["-m", "lightning_envs", "doctor", "--json"], ".", {**os.environ, "NCCL_DEBUG": "INFO"})
    report = json.loads(done.stdout)
    assert (report["backend"], len(report["ranks"]), "NCCL INFO" in done.stderr) == ("nccl", 2, True)


def test_plain_pytorch(start):
    stdout, _ = finish(start(*TORCHRUN, f"--nproc-per-node={GPUS}", ROOT / "examples/plain_pytorch.py"))
    assert f"{GPUS} ranks summed 0..99 to 4950" in stdout


def test_doctor(start):
    command = [*TORCHRUN, f"--nproc-per-node={GPUS}", "-m", "lightning_envs", "doctor", "--json"]
    report = json.loads(finish(start(*command, NCCL_DEBUG="INFO"))[0])
    assert (report["backend"], report["ranks"][0]["gpu"]) == ("nccl", f"cuda:0 {torch.cuda.get_device_name(0)}")


def test_more_tasks_than_gpus(start):
    tasks = torch.cuda.device_count() + 1
    _, log = finish(start(*TORCHRUN, f"--nproc-per-node={tasks}", TRAIN), succeeds=False)
    assert f"{tasks} processes, but has only {tasks - 1} GPU" in log


def test_one_gpu_under_two_names(start):
    names = ["0", f"GPU-{torch.cuda.get_device_properties(0).uuid}"]
    tasks = [start(sys.executable, TRAIN, **srun((2,), rank, CUDA_VISIBLE_DEVICES=names[rank])) for rank in range(2)]
    assert all("Ranks 0 and 1 would both use GPU" in finish(task, succeeds=False)[1] for task in tasks)


def test_one_visible_gpu_a_task(start):
    """With one GPU in the machine, the two tasks can share it only through Gloo."""
    strategy = "'ddp'" if GPUS > 1 else "train.pl.strategies.DDPStrategy(process_group_backend='gloo')"
    source = (
        f"import functools, train; train.pl.Trainer = functools.partial(train.pl.Trainer, strategy={strategy}); "
        "train.train(); train.reporting.report(**train.report, gpu=train.torch.cuda.max_memory_allocated())"
    )
    tasks = [
        start(sys.executable, "-c", source, **srun((2,), rank, CUDA_VISIBLE_DEVICES=rank % GPUS)) for rank in range(2)
    ]
    for task in tasks:
        finish(task)
    assert sorted((report["local_rank"], report["gpu"] > 0) for report in reports()) == [(0, True), (1, True)]
    assert [report["weight"] for report in reports()] == pytest.approx([WEIGHT] * 2)


def test_building_a_trainer_does_not_start_cuda(start):
    source = "import torch, pytorch_lightning as pl; print(pl.Trainer().world_size, torch.cuda.is_initialized())"
    assert finish(start(sys.executable, "-c", source, **srun((2,), CUDA_VISIBLE_DEVICES=0)))[0].split() == [
        "2",
        "False",
    ]


def test_resumes_after_sigterm(start):
    script = TESTS / "scripts/preemptible.py"
    variables = batch(SIGNAL="kill -TERM $OWN_PID", TRAINER=json.dumps({"strategy": "ddp", "devices": GPUS}))
    finish(start(sys.executable, script, **variables), succeeds=False)
    finish(start(sys.executable, script, **variables, SLURM_RESTART_COUNT="1"))
    assert [report["step"] for report in reports() if "step" in report and report["rank"] == 0] == list(range(40))
