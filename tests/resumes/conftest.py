"""A Slurm job in this process: a stand-in for scontrol, and the means to start the script again."""

import logging
import threading

import pytest

from lightning_envs.core.log import log
from lightning_envs.resilience import guard, leaving
from lightning_envs.resilience.checkpoints import CheckpointDirectory
from lightning_envs.resilience.save_timer import SaveTimer
from lightning_envs.session import session
from tests.resumes.kills import AT_EVERY_STEP
from tests.unit.environs import batch, enter


@pytest.fixture(autouse=True)
def scontrol(tmp_path, monkeypatch):
    path = tmp_path / "bin/scontrol"
    path.parent.mkdir()
    path.write_text(f'#!/bin/sh\n[ "$1" != requeue ] || echo "$@" >>{tmp_path}/requeues\n')
    path.chmod(0o755)
    enter(batch(PATH=path.parent))
    monkeypatch.setattr(leaving, "_SECONDS_FOR_THE_SCHEDULER_TO_END_US", 0)
    # So that a stop asked for in a validation is made there.
    monkeypatch.setattr(guard, "_SECONDS_TO_END_A_STRETCH", 0)
    return path


@pytest.fixture
def slow_disk(monkeypatch):
    """Step 3's periodic save is written only once the event is set, and no other is made."""
    may_write, save_checkpoint = threading.Event(), CheckpointDirectory.save_checkpoint

    def held_up(*arguments):
        assert may_write.wait(20)
        save_checkpoint(*arguments)

    enter(AT_EVERY_STEP)
    monkeypatch.setattr(SaveTimer, "is_due", lambda *_: session().fit.trainer.global_step == 3)
    monkeypatch.setattr(CheckpointDirectory, "save_checkpoint", held_up)
    return may_write


@pytest.fixture
def messages():
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    yield lines
    log.removeHandler(handler)
