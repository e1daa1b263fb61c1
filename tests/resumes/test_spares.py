"""Between two periodic saves, rank 0 holds a later one in memory, and writes it if training breaks."""

import io
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.plugins import TorchCheckpointIO

from lightning_envs.core import settings
from lightning_envs.integration import writing
from lightning_envs.resilience import save_timer, spare
from lightning_envs.resilience.save_timer import SaveTimer
from lightning_envs.resilience.snapshot import Snapshot
from tests.resumes.kills import at_step, every_fourth, kill, train, unbroken
from tests.unit.environs import enter

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def at_every_step(monkeypatch):
    enter({settings.SAVE_EVERY: "1h"})
    monkeypatch.setattr(save_timer, "_FEWEST_SECONDS_TO_A_SPARE", 0)
    monkeypatch.setattr(save_timer, "_MOST_SPARES_AN_INTERVAL", float("inf"))
    monkeypatch.setattr(save_timer, "_SHARE_FOR_SPARES", float("inf"))
    monkeypatch.setattr(spare, "_FEWEST_SECONDS", 60)


def files(pattern):
    return [path.parent.name.rpartition("-")[0] for path in Path().rglob(pattern)]


def test_an_exception_writes_the_spare(at_every_step):
    seen = []
    kill(at_step(9, lambda: seen.extend([files("model.ckpt"), files("rank-0.pt")])), at=10)
    assert (seen, files("model.ckpt")) == ([[], ["step-9"]], ["step-10"])
    assert train() == (list(range(10, 18)), unbroken())


def test_a_standstill_writes_the_spare_and_training_may_go_on(at_every_step, monkeypatch):
    def stand_still():
        patience = time.monotonic() + 20
        while not files("latest.json") and time.monotonic() < patience:
            time.sleep(0.05)
        seen.extend(files("model.ckpt"))

    seen, shorten = [], at_step(6, lambda: monkeypatch.setattr(spare, "_FEWEST_SECONDS", 0.5))
    assert train(shorten, at_step(7, stand_still)) == (list(range(18)), unbroken())
    assert (seen, files("rank-0.pt")) == (["step-7"], ["step-18"])


def test_the_scripts_checkpoints_and_spares_take_turns(at_every_step):
    kill(every_fourth(), at=10)
    assert train(every_fourth()) == (list(range(10, 18)), unbroken(every_fourth()))


def test_a_plugin_that_writes_at_once_gets_no_spares(at_every_step):
    class Own(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            super().save_checkpoint(*args, **kwargs)

    kill(at=10, plugins=[Own()])
    assert files("step-*/*") == []


def test_no_spare_waits_for_a_write(at_every_step, slow_disk, monkeypatch):
    def is_due(timer, _):
        timer.is_spare = bool(calls) and timer._can_take_spare()
        calls.append(timer.is_spare)
        return len(calls) == 1

    calls = []
    monkeypatch.setattr(SaveTimer, "is_due", is_due)
    kill(at_step(5, lambda: slow_disk.set() or time.sleep(1)), at=7)
    assert calls == [False] * 6 + [True] * 2


def test_without_the_setting_there_are_no_spares(at_every_step):
    del os.environ[settings.SAVE_EVERY]
    dumps = []
    train(LambdaCallback(on_save_checkpoint=lambda *_: dumps.append(1)))
    assert dumps == []


@pytest.mark.parametrize(
    ("interval", "cost", "expected"),
    [
        (1, 0, [(1, False), (2, False), (3, False)]),
        (5, 0, [(2, True), (4, True), (5, False)]),
        (1800, 0.25, [(60, True), (120.25, True), (180.5, True)]),
        (1800, 10, [(60, True), (1070, True), (1800, False)]),
    ],
)
def test_when_spares_are_due(monkeypatch, interval, cost, expected):
    now, found = 0, []
    monkeypatch.setattr(time, "monotonic", lambda: now)
    timer = SaveTimer(interval, None, "", lambda: True)
    while len(found) < 3:
        now += 0.25
        if timer.is_due(0):
            found.append((now, timer.is_spare))
            now += cost
            timer.restart()
    assert found == expected


@pytest.mark.parametrize(
    ("gaps", "stall", "expected"),
    [
        pytest.param([60, 9, 1, 1, 1, 1], "10m", 4, id="the start is no pause"),
        pytest.param([1] * 5 + [4] + [1] * 99, "10m", 10, id="a pause is remembered"),
        pytest.param([1] * 5 + [200], "off", 15, id="before the launcher's kill"),
        pytest.param([1] * 5 + [4], "6s", 3, id="before the watchdog"),
        pytest.param([30] * 5, "10m", 62, id="long steps"),
    ],
)
def test_what_counts_as_a_standstill(monkeypatch, gaps, stall, expected):
    now = 0
    enter({settings.STALL: stall})
    monkeypatch.setattr(time, "monotonic", lambda: now)
    stride = spare.Stride()
    for gap in gaps:
        now += gap
        stride.note_boundary()
    assert stride.seconds_to_a_standstill() == expected


def test_a_save_that_gives_nothing_to_go_on_from_leaves_the_spare(at_every_step):
    def save(trainer, *_):
        trainer.save_checkpoint("crash.ckpt")

    kill(LambdaCallback(on_exception=save), at=10)
    assert train() == (list(range(10, 18)), unbroken())


def test_in_a_job_sigterm_waits_for_the_write(at_every_step, monkeypatch):
    def write(*arguments):
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.5)
        own_write(*arguments)

    own_write, seen = Snapshot.write, []
    monkeypatch.setattr(writing, "_SECONDS_IN_SILENCE", 0)
    monkeypatch.setattr(Snapshot, "write", write)
    before = signal.signal(signal.SIGTERM, lambda *_: seen.extend(files("model.ckpt")))
    try:
        kill(at=10)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == ["step-10"]


def test_a_snapshot_takes_over_the_memory_of_the_one_before():
    def addresses(snapshot):
        return {each.data_ptr() for _, each, _ in snapshot._records if isinstance(each, torch.UntypedStorage)}

    state = {"large": torch.rand(2**20), "alike": torch.rand(2**20), "small": torch.rand(3), "none": torch.rand(0)}
    before = addresses(first := Snapshot(state))
    state["large"] += 1
    state["new"] = torch.rand(2**20 + 1)
    torch.save(state, expected := io.BytesIO())
    second = Snapshot(state, first)
    state["alike"] += 1
    second.write(found := io.BytesIO())
    assert (found.getvalue() == expected.getvalue(), before < addresses(second)) == (True, True)
