"""A validation is cut short while other weights are in the model, and the script's closing hooks do more than swap."""

import pickle
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch.optim import lr_scheduler

from tests.resumes.attempts import Clock, in_peace, interrupted
from tests.resumes.hooked import flaws
from tests.resumes.test_hooks_and_logs import Model, fit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*LeafSpec")
WHOLE = ("on_validation_start", "on_validation_end")
EPOCH = ("on_validation_epoch_start", "on_validation_epoch_end")
MODE = ("on_validation_model_eval", "on_validation_model_train")


class Manual(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.spare = torch.nn.Linear(1, 1).requires_grad_(False)
        self.register_buffer("shift", torch.ones(1))
        self.register_buffer("mask", None, persistent=False)

    def training_step(self, batch, index):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, index) * self.shift)
        self.optimizers().step()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [lr_scheduler.StepLR(optimizer, 2, 0.5)]

    def swap(self):
        self.first.weight.data, self.spare.weight.data = self.spare.weight.data, self.first.weight.data

    def schedule(self):
        self.lr_schedulers().step()

    def score(self):
        with open("scores", "a") as scores:
            scores.write(f"{self.global_step}\n")

    def cache(self):
        if not self.trainer.sanity_checking:
            self.mask = torch.ones(20_000)

    def clear(self):
        self.shift.zero_()

    def count(self):
        self.shift += 1


def doing(*names):
    """A hook, of a callback or of the module, that calls those methods of the module."""

    def hook(*arguments):
        for name in names:
            getattr(arguments[-1], name)()

    return hook


def assert_exact(messages, *, module, callback=pl.Callback):
    def script(clock):
        Path("scores").touch()
        return fit(clock, callback(), model=type("Hooked", (Manual,), module)), Path("scores").read_text()

    resumed = interrupted(script, Clock([2, 6], ["on_validation_batch_start"]))
    assert (resumed, flaws(messages)) == ((in_peace(script), 2), [])


def hooks(names, opening, closing):
    return {names[0]: doing(*opening), names[1]: doing(*closing)}


@pytest.mark.parametrize(("swapping", "scoring"), [(WHOLE, EPOCH), (EPOCH, WHOLE), (MODE, EPOCH)])
def test_only_the_modules_hook_that_swapped_is_closed(messages, swapping, scoring):
    assert_exact(messages, module=hooks(swapping, ["swap"], ["swap"]) | hooks(scoring, [], ["schedule", "score"]))


@pytest.mark.parametrize("swapping", [WHOLE, EPOCH, (WHOLE[0], EPOCH[1]), (EPOCH[0], WHOLE[1])])
@pytest.mark.parametrize("scoring", [WHOLE, EPOCH])
def test_only_the_callback_that_swapped_is_closed(messages, swapping, scoring):
    callback = type("Swapping", (pl.Callback,), hooks(swapping, ["swap"], ["swap"]))
    assert_exact(messages, module=hooks(scoring, [], ["schedule", "score"]), callback=callback)


@pytest.mark.parametrize(
    "pair", [(["swap"], ["schedule", "swap"]), (["schedule"], [])], ids=["while it swaps back", "while it opens"]
)
@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_a_hook_does_not_step_a_scheduler_twice(messages, pair, rate):
    def configure_optimizers(module):
        optimizer = torch.optim.SGD(module.first.parameters(), lr=rate(0.05))
        chain = [lr_scheduler.StepLR(optimizer, 2, 0.5), lr_scheduler.ExponentialLR(optimizer, 0.9)]
        return [optimizer], [lr_scheduler.ChainedScheduler(chain)]

    assert_exact(messages, module={**hooks(EPOCH, *pair), "configure_optimizers": configure_optimizers})


@pytest.mark.parametrize("hook", [*WHOLE, "on_train_epoch_start"])
def test_a_hook_that_is_watched_may_pickle_the_profiler(hook):
    def copy_profiler(trainer, _):
        copies.append(pickle.loads(pickle.dumps(trainer.profiler)))

    copies = []
    fit(pl.callbacks.LambdaCallback(**{hook: copy_profiler}), num_sanity_val_steps=0)
    assert [each.profile.__self__ is each for each in copies] == [True] * 3


def test_an_optimizers_note_of_the_weights_form_is_left_alone(messages):
    def in_form(form, factor):
        def hook(module, *_):
            group = module.trainer.optimizers[0].param_groups[0]
            if group.get("form", "training") != form:
                module.first.weight.data *= factor
            group["form"] = form

        return hook

    forms = {"on_train_batch_start": in_form("training", 0.5), "on_validation_batch_start": in_form("scoring", 2)}
    assert_exact(messages, module=forms | {"on_train_epoch_end": forms["on_train_batch_start"]})


def test_a_hook_that_clears_counters_is_not_closed(messages):
    counting = hooks(EPOCH, ["clear"], ["count", "score"])
    assert_exact(messages, module=counting, callback=type("Counting", (pl.Callback,), counting))


def test_a_new_cache_is_no_reason_to_close(messages):
    assert_exact(messages, module={**hooks(EPOCH, [], ["score"]), "on_validation_batch_end": lambda m, *_: m.cache()})
