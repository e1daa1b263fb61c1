"""Strategies that shard the model, stopped and resumed for real on the CPU."""

import re
import shutil
from pathlib import Path

import pytest
import pytorch_lightning as pl

from tests.resumes.ranks import launch


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fsdp2", "deepspeed"])
def test_a_sharded_run_is_the_unbroken_one(kind):
    if kind == "deepspeed":
        pytest.importorskip("deepspeed")
    elif not hasattr(pl.strategies, "ModelParallelStrategy"):
        pytest.skip("this Lightning has no FSDP2")
    said = {"trainer": {"accelerator": "cpu"}, "SHARDED": kind, "DS_ACCELERATOR": "cpu"}
    launch(2, stop="1 training 4", **said)
    given = shutil.copytree(next(Path().rglob("model.ckpt")), Path("given.ckpt").absolute())
    launch(2, stop="0 training 14", **said)
    last = launch(2, CKPT_PATH=given, **said)
    assert re.search(r"not from ckpt_path=\S+ \(step [45]\)", last.log)
    assert (last.results, "not exact" in last.log) == (launch(2, folder="stock", **said).results, False)
