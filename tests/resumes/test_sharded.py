"""Strategies that shard the model, stopped and resumed for real on the CPU."""

import re
import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl

from tests.resumes.ranks import launch

pytestmark = pytest.mark.slow


@pytest.fixture(params=["fsdp2", "deepspeed"])
def sharded(request):
    if request.param == "deepspeed":
        pytest.importorskip("deepspeed")
    elif not hasattr(pl.strategies, "ModelParallelStrategy"):
        pytest.skip("this Lightning has no FSDP2")
    return {"SHARDED": request.param, "DS_ACCELERATOR": "cpu"}


def test_a_sharded_run_is_the_unbroken_one(sharded):
    # With 15 batches an epoch, DeepSpeed's optimizer steps at other batches of the second than Lightning counts.
    said = {"trainer": {"accelerator": "cpu", "accumulate_grad_batches": 2}, **sharded}
    launch(2, stop="1 training 4", **said)
    given = shutil.copytree(next(Path().rglob("model.ckpt")), Path("given.ckpt").absolute())
    launch(2, stop="0 training 14", **said)
    last = launch(2, CKPT_PATH=given, **said)
    assert re.search(r"not from ckpt_path=\S+ \(step [23]\)", last.log)
    assert (last.results, "not exact" in last.log) == (launch(2, folder="stock", **said).results, False)


def test_a_long_validation_between_accumulated_batches_is_cut_off_and_the_loss_is_named(sharded):
    trainer = {"accelerator": "cpu", "limit_train_batches": 4, "val_check_interval": 3, "accumulate_grad_batches": 2}
    said = {"trainer": {**trainer, "max_epochs": 1}, "LONG": "all", **sharded}
    first = launch(2, stop="0 validation 3", **said)
    assert 2 < max(report.get("validated", 0) for report in first.reports) < 20
    last = launch(2, **said)
    assert re.search(r"not exact: .* sharded gradients cannot be saved", last.log)
    assert (len(set(first.samples(0) + last.samples(0))), len(last.samples(0)), len(last.results)) == (16, 4, 2)


def test_no_resume_builds_on_a_checkpoint_between_accumulated_batches(sharded):
    said = {"trainer": {"accelerator": "cpu", "accumulate_grad_batches": 2}, "EVERY": 5, **sharded}
    launch(2, stop="0 training 23", HOW="kill -KILL $OWN_PID", **said)
    last = launch(2, **said)
    assert (last.results, "not exact" in last.log) == (launch(2, folder="stock", **said).results, False)
