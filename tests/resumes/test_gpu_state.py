"""State that only a GPU has, with a mocked one."""

import gc
from collections import defaultdict, deque
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch

from lightning_envs.resilience import attributes, devices, plain
from lightning_envs.resilience.randomness import Generators
from tests.resumes.attempts import in_peace, interrupted
from tests.resumes.hooked import flaws
from tests.resumes.test_hooks_and_logs import at_batches, fit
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


def load(make, owner):
    """Let a load set what `make` returns. It was on the meta device at the save, and is moved by a copy on the CPU."""
    with torch.device("meta"):
        paths = devices.paths_on(torch.device("meta"), attributes.walk({"module": SimpleNamespace(**make())}))
    with devices.returning_to(torch.device("cpu"), {"module": owner}, attributes.walk({"module": owner}), paths):
        vars(owner).update(make())
        tensors = [each for each in gc.get_objects() if plain.is_dense(each) and each.dtype is torch.float64]
        # Held, so that no copy gets the same address.
        storages = {each: each.untyped_storage() for each in tensors}
    return lambda tensor: tensor.untyped_storage().data_ptr() != storages[tensor].data_ptr()


def ones(*shape, **said):
    return torch.ones(shape, dtype=torch.float64, **said)


@pytest.mark.parametrize("count", [2, 200])
def test_tensors_that_a_load_has_put_on_the_cpu_go_back_to_their_device(count):
    def make():
        many = {f"layer {n}": ones(1) for n in range(count)} | {"step": ones(1, device="cpu")}
        return {"many": many, "learned": [torch.nn.Parameter(ones(1))], "net": torch.nn.BatchNorm1d(1).double()}

    was_moved = load(make, owner := SimpleNamespace())
    assert [was_moved(each) for each in (*owner.learned, *owner.many.values())] == [True] * (count + 1) + [False]
    assert not any(map(was_moved, (owner.net.weight, owner.net.running_mean)))


def test_a_tensor_that_the_load_leaves_alone_is_not_moved():
    lazy = ones(1)
    was_moved = load(lambda: {"lazy": lazy if ones().is_cpu else ones(1)}, SimpleNamespace(lazy=lazy))
    assert not was_moved(lazy)


def test_the_views_of_a_moved_tensor_still_share_its_memory():
    def make():
        flat = ones(6).cumsum(0)
        hidden = deque([flat.view(2, 3).T[1:], flat.detach()])
        return {"flat": flat, "parts": list(flat.split(3)), "hidden": hidden}

    was_moved = load(make, owner := SimpleNamespace())
    owner.flat.mul_(10)
    assert was_moved(owner.flat)
    assert [each.tolist() for each in owner.parts] == [[10, 20, 30], [40, 50, 60]]
    assert [each.tolist() for each in owner.hidden] == [[[20, 50], [30, 60]], owner.flat.tolist()]


def test_a_slice_of_the_scripts_data_is_moved_alone():
    owner = SimpleNamespace(data=(data := ones(6).cumsum(0)))
    was_moved = load(lambda: {"fixed": data[1:3] if ones().is_cpu else ones(2)}, owner)
    assert (was_moved(data), owner.fixed.tolist(), owner.fixed.untyped_storage().nbytes()) == (False, [2, 3], 16)


def test_a_list_of_the_modules_parameters_still_holds_them():
    owner = SimpleNamespace(net=(net := torch.nn.Linear(1, 1)))
    load(lambda: {"frozen": [net.weight if ones().is_cpu else torch.nn.Parameter(ones(1))]}, owner)
    assert owner.frozen[0] is net.weight


def test_a_resumed_fit_moves_what_a_callback_has_loaded(monkeypatch):
    class Average(pl.Callback):
        flat = None

        def on_train_batch_end(self, trainer, module, *_):
            if self.flat is None:
                self.load_state_dict({"flat": torch.zeros(2)})
            self.flat += module.first.weight.item()
            module.first.bias.data += self.parts[1] / 100

        def state_dict(self):
            return {"flat": self.flat}

        def load_state_dict(self, state):
            self.flat, self.parts = state["flat"], list(state["flat"].split(1))
            loads.append((self.flat, self.flat.untyped_storage()))

    def script(clock):
        return fit(clock, Average())

    loads = []
    monkeypatch.setattr(devices, "paths_on", lambda _, slots: [s.path for s in slots if s.path[-1] == "flat"])
    assert interrupted(script, at_batches(3)) == (in_peace(script), 1)
    assert [tensor.data_ptr() != was.data_ptr() for tensor, was in loads] == [False, True, False]


def test_a_moved_tensor_is_still_trained_by_its_optimizer():
    def make():
        optimizer = torch.optim.SGD([scale := ones(requires_grad=True)], lr=0.25)
        optimizer.register_load_state_dict_post_hook(reloaded.append)
        return {"scale": scale, "optimizer": optimizer}

    reloaded = []
    was_moved = load(make, owner := SimpleNamespace())
    owner.scale.backward()
    owner.optimizer.step()
    assert (was_moved(owner.scale), owner.scale.item(), reloaded) == (True, 0.75, [owner.optimizer])


def test_tensors_of_unusual_kinds_keep_their_values_in_a_move():
    kinds = [torch.eye(2).to_sparse(), torch.tensor([1j]).conj(), torch.empty(0, 2), torch.ones(1).expand(3) > 0]
    kinds += [torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8), torch.ones(2, dtype=torch.bfloat16)]
    before, owner = [*map(repr, kinds)], SimpleNamespace()
    with devices.returning_to(torch.device("cpu"), {"module": owner}, (), [("module", "kinds", n) for n in range(6)]):
        owner.kinds = kinds
    assert [*map(repr, owner.kinds)] == before


def test_the_search_for_loaded_tensors_adds_no_key_to_a_defaultdict():
    owner = SimpleNamespace(outputs=defaultdict(list))
    with devices.returning_to(GPU, {"module": owner}, (), [("module", "outputs", "loss", 0)]):
        pass
    assert owner.outputs == {}
