"""Resumes on CUDA, against stock Lightning left in peace: bit for bit."""

import pytest

from tests.gpu.hosts import NEEDS_A_GPU, on_two_hosts
from tests.resumes.ranks import launch

pytestmark = NEEDS_A_GPU
TWO_NODES = {"accelerator": "cuda", "devices": 1, "num_nodes": 2}
ONE_TASK = {"SLURM_NTASKS": 1, "SLURM_NPROCS": 1}
SHORT = {"limit_train_batches": 4, "max_epochs": 1}
KILL = "kill -KILL $OWN_PID"


@pytest.mark.parametrize(
    ("stop", "said"),
    [
        ("0 training 40", {"WORKERS": 2}),
        ("0 training 7", {"MANUAL": 1}),
        ("0 validation 3", {"LONG": "rank 0", "trainer": {"val_check_interval": 3, "accumulate_grad_batches": 2}}),
        ("0 training 9", {"trainer": {"precision": "16-mixed", "strategy": "ddp"}}),
        ("0 training 40", {"NOISE": 1}),
        ("0 training 40", {"AVERAGES": 1}),
    ],
    ids=[
        "pinned memory",
        "gradients gathered by hand",
        "in a validation",
        "mixed precision",
        "a generator on CUDA",
        "a callback's tensors",
    ],
)
def test_an_exact_resume_with_dropout(stop, said):
    said = {
        **said,
        **ONE_TASK,
        "trainer": {"accelerator": "cuda", "limit_train_batches": 25, **said.get("trainer", {})},
    }
    if "LONG" in said:
        said["trainer"] |= {"limit_train_batches": 4, "max_epochs": 1}
    launch(1, stop=stop, **said)
    resumed = launch(1, **said)
    assert (resumed.results, "not exact" in resumed.log) == (launch(1, folder="stock", **said).results, False)


@pytest.mark.parametrize(("dropout", "is_exact"), [(0, True), (0.3, False)])
def test_only_the_dropout_inside_an_rnn_is_lost_and_the_resume_says_so(dropout, is_exact):
    said = {"RNN": dropout, **ONE_TASK, "trainer": {"accelerator": "cuda", "max_epochs": 1}}
    launch(1, stop="0 training 7", **said)
    resumed, stock = launch(1, **said), launch(1, folder="stock", **said)
    assert (resumed.results == stock.results, "not exact" not in resumed.log) == (is_exact, is_exact), resumed.log


@pytest.mark.parametrize(
    ("stop", "said"),
    [
        pytest.param("1 training 17", {"WORKERS": 1}, id="ddp"),
        pytest.param(
            "1 validation 3", {"LONG": "all", "STASH": 1, "trainer": {**SHORT, "max_epochs": 2}}, id="in a validation"
        ),
        pytest.param("1 training 17", {"HOW": KILL, "EVERY": 5, "AVERAGES": 1}, id="killed, with a ModelCheckpoint"),
        pytest.param(
            "1 training 17", {"HOW": KILL, "LIGHTNING_ENVS_SAVE_EVERY": "0.1s", "PAUSE": 0.05}, id="periodic saves"
        ),
        pytest.param("1 training 17", {"SHARDED": "fsdp"}, id="fsdp"),
        pytest.param("1 training 17", {"SHARDED": "fsdp", "HOW": KILL, "EVERY": 5}, id="fsdp, killed"),
        pytest.param("1 training 17", {"SHARDED": "fsdp2"}, id="fsdp2"),
        pytest.param("1 training 17", {"SHARDED": "deepspeed_stage_2"}, id="deepspeed 2"),
        pytest.param("1 training 17", {"SHARDED": "deepspeed_stage_3"}, id="deepspeed 3"),
    ],
)
def test_an_exact_resume_of_two_nccl_ranks(stop, said):
    if "deepspeed" in said.get("SHARDED", ""):
        pytest.importorskip("deepspeed")
    said = {**said, "trainer": {**TWO_NODES, **said.get("trainer", {})}, "run": on_two_hosts}
    launch(2, stop=stop, **said)
    said.pop("HOW", None)
    resumed, stock = launch(2, **said), launch(2, folder="stock", **said)
    assert (len(resumed.results), resumed.results, "not exact" in resumed.log) == (2, stock.results, False), resumed.log
