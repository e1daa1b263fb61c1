"""Real NCCL, on one host. These need no cluster; they use two GPUs if there are two."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.cluster.harness import ROOT, TESTS
from tests.launches.cases import WEIGHT
from tests.resumes.ranks import launch
from tests.unit.environs import batch, srun

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]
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


@pytest.mark.parametrize(
    ("stop", "said"),
    [
        ("0 training 40", {"WORKERS": 2}),
        ("0 training 7", {"MANUAL": 1}),
        ("0 validation 3", {"LONG": "rank 0", "trainer": {"val_check_interval": 3, "accumulate_grad_batches": 2}}),
        ("0 training 9", {"trainer": {"precision": "16-mixed", "strategy": "ddp"}}),
    ],
    ids=["pinned memory", "gradients gathered by hand", "in a validation", "mixed precision"],
)
def test_an_exact_resume_with_dropout(stop, said):
    said = {**said, "trainer": {"accelerator": "cuda", "limit_train_batches": 25, **said.get("trainer", {})}}
    if "LONG" in said:
        said["trainer"] |= {"limit_train_batches": 4, "max_epochs": 1}
    launch(1, stop=stop, **said)
    resumed = launch(1, **said)
    assert (resumed.results, "not exact" in resumed.log) == (launch(1, folder="stock", **said).results, False)


def test_resumes_after_sigterm(start):
    script = TESTS / "scripts/preemptible.py"
    variables = batch(SIGNAL="kill -TERM $OWN_PID", TRAINER=json.dumps({"strategy": "ddp", "devices": GPUS}))
    finish(start(sys.executable, script, **variables), succeeds=False)
    finish(start(sys.executable, script, **variables, SLURM_RESTART_COUNT="1"))
    assert [report["step"] for report in reports() if "step" in report and report["rank"] == 0] == list(range(40))
