"""A Slurm job in this process: a stand-in for scontrol, and the means to start the script again."""

import logging

import pytest

from lightning_envs.core.log import log
from lightning_envs.resilience import guard, leaving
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
def messages():
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    yield lines
    log.removeHandler(handler)
