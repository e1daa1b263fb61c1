"""A validation that is cut short has changed buffers, and will change them again after the restart."""

import pytest
import pytorch_lightning as pl
import torch

from tests.resumes.attempts import QUIET, Clock, in_peace, interrupted
from tests.resumes.test_hooks_and_logs import Model, at_batches, fit, flaws

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*(LeafSpec|quantization)")


class Quantized(Model):
    def __init__(self):
        super().__init__()
        self.second = torch.nn.Sequential(torch.ao.quantization.FakeQuantize(), self.second)

    def validation_step(self, batch, index):
        self.second(torch.tensor([[-5.0], [5.0]]) * (1 + batch))


class Counting(Model):
    size = 1

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(self.size))
        self.register_buffer("cache", None, persistent=False)

    def training_step(self, batch, index):
        return super().training_step(batch, index) / (1 + self.seen[0])

    def validation_step(self, batch, index):
        self.seen += 1
        self.cache = torch.ones(2)


class Large(Counting):
    size = 20_000


class Aliasing(Counting):
    def validation_step(self, batch, index):
        self.seen = self.first.bias.detach().abs() if index == 2 else self.first.bias.detach()


class Swapping(Counting):
    def validation_step(self, batch, index):
        self.seen.data, self.first.bias.data = self.first.bias.data, torch.ones(1)
        self.first.bias.data = self.seen.data


class Resizing(Counting):
    def validation_step(self, batch, index):
        if not self.trainer.sanity_checking:
            self.seen.resize_(len(self.seen) + 1).fill_(len(self.seen))


def cut_short(model, *callbacks):
    def script(clock):
        return fit(clock, *callbacks, model=model)

    weights, restarts = interrupted(script, Clock([2], ["on_validation_batch_start"]))
    assert restarts == 1
    return weights == in_peace(script)


@pytest.mark.parametrize("model", [Quantized, Counting, Aliasing, Swapping, Resizing])
def test_small_buffers_get_their_values_back(messages, model):
    assert (cut_short(model), flaws(messages)) == (True, [])


@pytest.mark.parametrize("model", [Quantized, Counting])
def test_no_closing_hook_is_called_for_them(messages, model):
    class Opening(pl.Callback):
        def on_validation_start(self, *_):
            pass

        def on_validation_end(self, trainer, module):
            trainer.optimizers[0].param_groups[0]["lr"] *= 0.5

    assert (cut_short(model, Opening()), flaws(messages)) == (True, [])


def test_a_large_buffer_that_has_changed_is_said(messages):
    assert not cut_short(Large)
    assert ["cut short had changed the weights" in each for each in flaws(messages)] == [True]


def test_a_buffer_that_a_validation_before_the_fit_has_replaced_is_loaded(messages):
    class Replacing(Counting):
        def validation_step(self, batch, index):
            self.seen = self.seen + 1

    def validated():
        pl.Trainer(**QUIET).validate(module := Replacing(), verbose=False)
        return module

    def script(clock):
        return fit(clock, model=validated)

    assert (interrupted(script, at_batches(6)), flaws(messages)) == ((in_peace(script), 1), [])
