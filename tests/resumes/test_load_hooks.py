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
    loaded, starts = None, 0

    def on_fit_start(self, trainer, module):
        self.starts += 1
        self.head = copy.deepcopy(module.head).requires_grad_(False)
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


@pytest.mark.parametrize("kills", [False, True], ids=["a stop", "the script's file"])
@pytest.mark.parametrize(("cls", "starts"), [(ByState, 2), (ByHooks, 2), (AtOnce, 1), (AddedByAHook, 1)])
def test_on_fit_start_runs_again_only_for_state_that_it_has_missed(messages, cls, starts, kills):
    made = []

    def script(callback):
        made.append(cls())
        return fit(callback, made[-1], *[every_fourth()] * kills)

    assert is_exact(script, kills=kills)
    assert (made[-1].starts, flaws(messages)) == (starts, [])


def test_state_that_is_never_put_to_use_is_said(messages):
    class Forgetful(ByState):
        def load_state_dict(self, state):
            pass

    assert not is_exact(lambda callback: fit(callback, Forgetful()))
    assert ["Forgetful is not as it was saved" in each for each in flaws(messages)] == [True]


def test_a_hook_that_removes_one_callbacks_state(messages):
    def remove(_, checkpoint):
        del checkpoint["callbacks"]["AtOnce"]

    assert is_exact(lambda callback: fit(callback, AtOnce(), every_fourth(), on_save_checkpoint=remove))
    assert not flaws(messages)
