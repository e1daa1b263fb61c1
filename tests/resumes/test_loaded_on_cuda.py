"""Load hooks get their tensors on the CPU. On a real GPU, what they make of them must go on working."""

from collections import deque
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch

from lightning_envs.resilience import devices
from tests.gpu.hosts import NEEDS_A_GPU
from tests.resumes.attempts import in_peace, interrupted
from tests.resumes.hooked import flaws
from tests.resumes.test_hooks_and_logs import at_batches, fit

pytestmark = [*NEEDS_A_GPU, pytest.mark.filterwarnings("ignore")]
GPU = torch.device("cuda", 0)


class Views(pl.Callback):
    flat = None

    def on_train_batch_end(self, trainer, module, *_):
        if self.flat is None:
            self.load_state_dict({"flat": torch.zeros(6, device=module.device)})
        self.flat += module.first.weight.detach()[0] * torch.arange(6, device=module.device)
        module.first.bias.data += (self.parts[1].sum() + self.hidden[0][0, 1]) / 1000

    def state_dict(self):
        return {"flat": self.flat}

    def load_state_dict(self, state):
        self.flat = state["flat"]
        self.parts, self.hidden = list(self.flat.split(3)), deque([self.flat.view(2, 3).T[1:]])


class Learned(pl.Callback):
    """Trains a tensor with an optimizer of its own."""

    scale = None

    def __init__(self, make, **options):
        self.make, self.options = make, options

    def adopt(self, values):
        self.scale = self.make(values)
        self.optimizer = torch.optim.Adam([self.scale], lr=0.1, **self.options)

    def on_train_batch_end(self, trainer, module, *_):
        if self.scale is None:
            self.adopt(torch.ones(1, device=module.device))
        self.optimizer.zero_grad()
        (self.scale - module.first.weight.detach()).square().sum().backward()
        self.optimizer.step()
        module.first.bias.data += self.scale.detach() / 100

    def state_dict(self):
        return {"scale": self.scale.detach(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.adopt(state["scale"])
        self.optimizer.load_state_dict(state["optimizer"])


@pytest.mark.parametrize(
    "callback",
    [
        pytest.param(Views, id="views"),
        pytest.param(lambda: Learned(torch.Tensor.requires_grad_), id="a tensor and its optimizer"),
        pytest.param(lambda: Learned(torch.nn.Parameter), id="a parameter and its optimizer"),
        pytest.param(lambda: Learned(torch.nn.Parameter, fused=True), id="a fused optimizer"),
    ],
)
def test_a_callback_that_does_not_move_what_it_loads_resumes_exactly(callback, messages):
    def script(clock):
        return fit(clock, callback(), accelerator="cuda", devices=1)

    assert (interrupted(script, at_batches(3, 7)), flaws(messages)) == ((in_peace(script), 2), [])


def test_tensors_of_unusual_kinds_arrive_with_their_values():
    def kinds():
        dense = [torch.empty(0, 2), torch.tensor([True]).expand(3), torch.arange(2, dtype=torch.bfloat16)]
        return [*dense, torch.eye(2).to_sparse(), torch.tensor([1j]).conj(), torch.arange(2.0).pin_memory()]

    owner = SimpleNamespace()
    with devices.returning_to(GPU, {"module": owner}, (), [("module", "kinds", n) for n in range(len(kinds()))]):
        owner.kinds = kinds()
    torch.testing.assert_close(owner.kinds, [each.to(GPU) for each in kinds()], rtol=0, atol=0)
