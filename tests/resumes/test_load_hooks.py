"""A script's load hooks also run for our saves, and later than Lightning would call them."""

import copy

import pytest
import pytorch_lightning as pl
import torch

from tests.resumes.attempts import Clock, in_peace, interrupted
from tests.resumes.hooked import fit, flaws
from tests.resumes.kills import every_fourth

pytestmark = pytest.mark.filterwarnings("ignore")


def is_exact(script, *, kills=False):
    return (in_peace(script), 1) == interrupted(script, Clock([7], ["on_train_batch_start"], kills))


def drop_head(_, checkpoint):
    if "lightning_envs" not in checkpoint:
        checkpoint["state_dict"]["head.1.weight"] = torch.zeros(1, 8)


FINE_TUNING = {
    "optimizers": lambda _, checkpoint: checkpoint.update(optimizer_states=[], lr_schedulers=[]),
    "rate": lambda _, checkpoint: checkpoint["optimizer_states"][0]["param_groups"][0].update(lr=0.5),
    "loops": lambda _, checkpoint: checkpoint.pop("loops"),
    "head, unless the load is ours": drop_head,
}


@pytest.mark.parametrize("kills", [False, True], ids=["a stop", "the script's file"])
@pytest.mark.parametrize("part", FINE_TUNING)
def test_a_hook_for_fine_tuning(messages, part, kills):
    assert is_exact(lambda c: fit(c, *[every_fourth()] * kills, on_load_checkpoint=FINE_TUNING[part]), kills=kills)
    assert not flaws(messages)


class Average(pl.Callback):
    loaded = None

    def on_fit_start(self, trainer, module):
        self.head = copy.deepcopy(module.head).requires_grad_(False)
        self.take()

    def take(self):
        if self.loaded:
            self.head.load_state_dict(self.loaded)

    def on_train_batch_end(self, trainer, module, *_):
        for average, weight in zip(self.head.parameters(), module.head.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.1)

    def on_train_end(self, trainer, module):
        module.head.load_state_dict(self.head.state_dict())


class ByState(Average):
    def state_dict(self):
        return self.head.state_dict()

    def load_state_dict(self, state):
        self.loaded = state


class ByHooks(Average):
    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["average"] = self.head.state_dict()

    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.loaded = checkpoint["average"]


class AtOnce(ByState):
    def load_state_dict(self, state):
        self.head.load_state_dict(state)


class AddedByAHook(Average):
    def state_dict(self):
        return {"version": 1}

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["callbacks"][self.state_key]["head"] = self.head.state_dict()

    def load_state_dict(self, state):
        self.head.load_state_dict(state["head"])


class AtTrainingsStart(ByState):
    def on_fit_start(self, trainer, module):
        self.head = copy.deepcopy(module.head).requires_grad_(False)

    def on_train_start(self, trainer, module):
        self.take()


class Converting(AtOnce):
    def on_load_checkpoint(self, trainer, module, checkpoint):
        checkpoint["callbacks"][self.state_key] = list(checkpoint["callbacks"][self.state_key].items())

    def load_state_dict(self, state):
        self.head.load_state_dict(dict(state[:]))


class Replacing(pl.Callback):
    """Its `on_fit_start` reads the attribute that the load sets, and has no need of the loaded value."""

    def __init__(self):
        self.sums = {}

    def on_fit_start(self, trainer, module):
        self.sums["steps"] = 0

    def on_train_batch_end(self, *_):
        self.sums["steps"] += 1

    def state_dict(self):
        return self.sums

    def load_state_dict(self, state):
        self.sums = state


@pytest.mark.parametrize("kills", [False, True], ids=["a stop", "the script's file"])
@pytest.mark.parametrize("cls", [AtOnce, AddedByAHook, AtTrainingsStart, Converting, Replacing])
def test_state_that_is_put_to_use_after_the_load(messages, cls, kills):
    assert is_exact(lambda callback: fit(callback, cls(), *[every_fourth()] * kills), kills=kills)
    assert not flaws(messages)


@pytest.mark.parametrize("ckpt_path", [None, "last"])
@pytest.mark.parametrize("cls", [ByState, ByHooks])
def test_state_that_on_fit_start_has_missed_is_said(messages, cls, ckpt_path):
    def script(callback):
        return fit(callback, cls(), pl.callbacks.ModelCheckpoint("saved", save_last=True), ckpt_path=ckpt_path)

    assert not is_exact(script)
    assert [f"{cls.__name__}.on_fit_start has looked for `loaded`" in each for each in flaws(messages)] == [True]


def test_a_hook_that_removes_one_callbacks_state(messages):
    def remove(_, checkpoint):
        del checkpoint["callbacks"]["AtOnce"]

    assert is_exact(lambda callback: fit(callback, AtOnce(), every_fourth(), on_save_checkpoint=remove))
    assert not flaws(messages)
