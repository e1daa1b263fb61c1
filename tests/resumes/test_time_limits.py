"""The job's end comes near, with a stand-in for squeue. tests/launches/test_endings.py has the real one."""

import math
import os
import threading
import time
from pathlib import Path

import pytest
from pytorch_lightning.callbacks import LambdaCallback

from lightning_envs import LaunchError
from lightning_envs.core import settings
from lightning_envs.core.deadline import Background, Deadline
from lightning_envs.integration import pace
from lightning_envs.resilience.time_limit import TimeLimit
from tests.resumes.test_stopping import Model, interrupt, requeues, train
from tests.unit.environs import enter

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def leave(scontrol):
    """Sets the time left."""
    squeue = scontrol.with_name("squeue")
    squeue.write_text('#!/bin/sh\ncase "$*" in *%L) echo >>questions; read left <left; echo $left; esac')
    squeue.chmod(0o755)
    return lambda left: Path("left").write_text(f"{left}\n")


def questions():
    return Path("questions").read_text().count("\n")


def at_step(step, act):
    return LambdaCallback(on_train_batch_end=lambda trainer, *_: trainer.global_step == step and act())


@pytest.mark.parametrize("left", ["1-00:00:00", "UNLIMITED", ""])
def test_far_from_the_end_the_scheduler_is_asked_once(leave, left):
    leave(left)
    enter({settings.STOP_BEFORE: "5m"})
    assert (len(train(Model()).seen), questions()) == (18, 1)


@pytest.mark.parametrize("is_extended", [False, True])
def test_it_stops_before_the_end_unless_that_was_put_off(leave, messages, is_extended):
    def pass_the_time():
        leave("1:00:00" if is_extended else "4:59")
        time.sleep(2)

    leave("5:02")
    enter({settings.STOP_BEFORE: "5m"})
    if is_extended:
        assert (len(train(Model(), callbacks=[at_step(3, pass_the_time)]).seen), questions()) == (18, 2)
    else:
        assert len(interrupt(Model(), callbacks=[at_step(3, pass_the_time)]).seen) == 3
        assert (requeues(), messages[-1].startswith("The job ends within 5 min")) == (["requeue 77"], True)


def test_a_margin_that_leaves_no_time_is_not_requeued(leave, messages):
    leave("3:50")
    enter({settings.STOP_BEFORE: "5m", "SLURM_JOB_START_TIME": str(int(time.time()) - 10)})
    interrupt(Model())
    assert (requeues(), "leaves nothing of the job's 4 min" in messages[-1]) == ([], True)


@pytest.mark.parametrize("name", [settings.STOP_BEFORE, settings.SAVE_EVERY, settings.REQUEUE])
def test_a_bad_value_is_refused_before_training(name):
    enter({name: "1:30"})
    with pytest.raises(LaunchError, match=name):
        train(model := Model())
    assert model.seen == []


@pytest.mark.parametrize(
    ("left", "variables", "script", "lines"),
    [
        ("1:00", {}, "", 1),
        ("1:00", {}, "##SBATCH --signal=USR1@60", 1),
        ("1:00", {}, "#SBATCH --signal=USR1@60", 0),
        ("1:00", {settings.STOP_BEFORE: "5s"}, "", 0),
        ("300-00:00:00", {}, "", 0),
    ],
)
def test_a_fit_that_will_not_end_in_time_is_told_once(
    leave, scontrol, messages, monkeypatch, left, variables, script, lines
):
    monkeypatch.setattr(pace, "_SECONDS_TO_THE_FIRST_LOOK", 0)
    looks = []
    monkeypatch.setattr(pace, "Background", lambda look: looks.append(Background(look)))
    scontrol.write_text(f"#!/bin/sh\necho '{script}'")
    leave(left)
    os.environ.update(variables)
    model = Model()
    train(model, max_epochs=10**6, callbacks=[at_step(15, lambda: setattr(model.trainer, "should_stop", True))])
    assert all(look.wait(30) for look in looks)
    assert [settings.STOP_BEFORE in each and "--signal=USR1" in each for each in messages] == [True] * lines


def test_training_goes_on_while_the_scheduler_is_slow_to_tell_the_time_left(monkeypatch):
    is_over, waits = threading.Event(), []
    monkeypatch.setattr(pace, "_SECONDS_TO_THE_FIRST_LOOK", 0)
    monkeypatch.setattr(TimeLimit, "left", lambda _: waits.append(is_over.wait(10)) or math.inf)
    train(Model())
    assert waits == []
    is_over.set()
    deadline = Deadline(10)
    while not waits and not deadline.passed:
        deadline.pause(0.01)
    assert waits == [True]
