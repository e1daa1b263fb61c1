"""State that only a GPU has, with a mocked one."""

from types import SimpleNamespace

import pytest
import torch

from lightning_envs.resilience import attributes, devices
from lightning_envs.resilience.randomness import Generators
from tests.resumes.hooked import flaws
from tests.resumes.test_stopping import Model, interrupt, train

pytestmark = pytest.mark.filterwarnings("ignore")
GPU = torch.device("cuda", 0)


def test_a_random_state_is_set_only_if_it_has_changed(monkeypatch):
    states = [torch.zeros(16, dtype=torch.uint8)]
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda _: states[-1])
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, _: states.append(state))
    generators = Generators({}, (), GPU)
    generators.write(saved := generators.read())
    assert len(states) == 1
    states[0] += 1
    generators.write(saved)
    assert [state.sum() for state in states] == [16, 0]


@pytest.mark.parametrize("device", [GPU, torch.device("cpu")], ids=str)
def test_a_generator_that_the_script_makes_later_is_made_on_the_ranks_gpu(monkeypatch, device):
    class Generator:
        def __init__(self, device):
            self.device, self.state = device, torch.zeros(2, dtype=torch.uint8)

        def get_state(self):
            return self.state

        def set_state(self, state):
            self.state = state

    monkeypatch.setattr(torch, "Generator", Generator)
    module = SimpleNamespace(noise=None)
    Generators({"module": module}, (), device).write({("module", "noise"): ("torch cuda", b"\1\2")})
    made = module.noise and (module.noise.device, module.noise.state.tolist())
    assert made == ((GPU, [1, 2]) if device == GPU else None)


@pytest.mark.parametrize(
    ("layers", "dropout", "has_cudnn", "is_said"),
    [(2, 0.1, True, True), (1, 0.1, True, False), (2, 0, True, False), (2, 0.1, False, False)],
)
def test_the_dropout_of_a_cudnn_rnn_is_said(monkeypatch, messages, layers, dropout, has_cudnn, is_said):
    def with_rnn(model):
        model.rnn = torch.nn.LSTM(1, 1, layers, dropout=dropout)
        return model

    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: has_cudnn)
    interrupt(with_rnn(Model(signal_at=("train", 3))))
    assert train(with_rnn(Model())).seen[0][1] == 3
    assert ["cuDNN" in each for each in flaws(messages)] == [True] * is_said


@pytest.mark.parametrize("count", [2, 200])
def test_tensors_that_a_load_has_put_on_the_cpu_go_back_to_their_device(count):
    def kept(device):
        shared = torch.ones(1, device=device, requires_grad=True)
        many = {f"layer {n}": torch.ones(1, device=device) for n in range(count)}
        return {"one": shared, "twin": shared, "many": {**many, "step": torch.ones(1)}}

    gpu, owner = torch.device("meta"), SimpleNamespace()
    vars(owner).update(kept(gpu), lazy=torch.ones(1, device=gpu), net=torch.nn.BatchNorm1d(1, device=gpu))
    paths = devices.paths_on(gpu, attributes.walk({"module": owner}))
    owner = SimpleNamespace(lazy=torch.ones(1))
    with devices.returning_to(gpu, {"module": owner}, paths):
        vars(owner).update(kept("cpu"), net=torch.nn.BatchNorm1d(1))
    assert (owner.one.device, owner.one.requires_grad, owner.one.is_leaf, owner.one is owner.twin) == (gpu, *[True] * 3)
    assert [each.device.type for each in owner.many.values()] == ["meta"] * count + ["cpu"]
    assert {each.device.type for each in (owner.lazy, *owner.net.state_dict().values())} == {"cpu"}
