"""The states of random number generators: the process's own, and those that a script keeps in its objects."""

import importlib
import pickle
import random
import sys
from collections.abc import Hashable, Iterable, Mapping
from itertools import islice
from typing import Any

import torch

from lightning_envs.resilience import attributes, torch_internals, twisters
from lightning_envs.resilience.attributes import Path, Roots

# By path: the kind of generator, and its state. Bytes compare quickly, and cross between processes without a file.
States = dict[Path, tuple[str, bytes]]

_MOST_A_BATCH = 32
_TORCH: Path = ("torch",)
_PYTHON: Path = ("random",)
_NUMPY: Path = ("numpy.random",)


class Generators:
    """The process's generators, and those among the `slots` of `roots`. Of accelerators, only `device` counts."""

    def __init__(self, roots: Roots, slots: Iterable[attributes.Slot], device: torch.device | None = None) -> None:
        self._roots = roots
        self._device = device
        self._found: dict[Path, Any] = {_TORCH: torch.default_generator, _PYTHON: random}
        # By module: the last mark of its generator, and the state that went with it.
        self._known: dict[str, tuple[Hashable, tuple[str, bytes]]] = {}
        for slot in slots:
            if _is_generator(slot.value, device):
                self._found[slot.path] = slot.value
        if device is not None and hasattr(getattr(torch, device.type, None), "get_rng_state"):
            self._found[(device.type,)] = _OfDevice(device)

    @classmethod
    def within(cls, **parts: object) -> "Generators":
        """Those in the objects, and among the globals of the modules that define them."""
        modules = attributes.globals_of(*parts.values())
        roots = {**parts, **modules}
        return cls(roots, attributes.walk(roots, shallow=modules))

    @property
    def are_few(self) -> bool:
        """Tell whether all can be read at every batch."""
        return len(self._found) <= _MOST_A_BATCH

    def few(self) -> "Generators":
        nearest = islice(self._found.items(), _MOST_A_BATCH)
        return Generators(self._roots, (attributes.Slot(path, generator, True) for path, generator in nearest))

    def read(self) -> States:
        states = {
            path: self._read_twister(each) if each is random else _read(each) for path, each in self._found.items()
        }
        if (numpy_random := sys.modules.get("numpy.random")) is not None:
            states[_NUMPY] = self._read_twister(numpy_random)
        return states

    def write(self, states: Mapping[Path, tuple[str, bytes]]) -> None:
        for path, (kind, state) in states.items():
            generator = importlib.import_module("numpy.random") if path == _NUMPY else self._found.get(path)
            if generator is None and len(path) > 1 and (generator := _make(kind, self._device)) is not None:
                # The script makes it when it first needs it.
                attributes.put(self._roots, path, generator)
            # Setting a GPU's state, even to what it is, makes cuDNN draw a new seed for the dropout of its RNNs.
            if generator is not None and (now := _read(generator))[0] == kind and now[1] != state:
                _write(generator, kind, state)

    def _read_twister(self, module: Any) -> tuple[str, bytes]:
        mark, known = twisters.mark_of(module), self._known.get(module.__name__)
        if known is not None and known[0] == mark:
            return known[1]
        state = _read(module)
        # Another thread may have drawn meanwhile.
        if mark is not None and mark == twisters.mark_of(module):
            self._known[module.__name__] = mark, state
        return state


class _OfDevice:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def get_state(self) -> Any:
        return getattr(torch, self.device.type).get_rng_state(self.device)

    def set_state(self, state: torch.Tensor) -> None:
        getattr(torch, self.device.type).set_rng_state(state, self.device)


def _is_generator(value: Any, device: torch.device | None) -> bool:
    cls = type(value)
    if cls is torch.Generator:
        return bool(value.device.type in ("cpu", getattr(device, "type", None)))
    if issubclass(cls, random.Random):
        # One that draws its numbers elsewhere has no state here.
        return cls.getstate is random.Random.getstate
    return cls.__name__ in ("RandomState", "Generator") and str(cls.__module__).startswith("numpy.random")


def _read(generator: Any) -> tuple[str, bytes]:
    if isinstance(generator, torch.Generator | _OfDevice):
        return f"torch {generator.device.type}", b"".join(torch_internals.tensor_chunks(generator.get_state()))
    if generator is random or isinstance(generator, random.Random):
        return "python", pickle.dumps(generator.getstate())
    if hasattr(generator, "bit_generator") and hasattr(generator.bit_generator, "state"):
        return type(generator.bit_generator).__name__, pickle.dumps(generator.bit_generator.state)
    state = generator.get_state(legacy=False)
    if state["bit_generator"] == "MT19937":
        # This is read at every batch, and an array takes several times as long to pickle.
        state["state"]["key"] = state["state"]["key"].tobytes()
    return "RandomState", pickle.dumps(state)


def _write(generator: Any, kind: str, state: bytes) -> None:
    if kind.startswith("torch"):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif kind == "python":
        generator.setstate(pickle.loads(state))
    elif kind == "RandomState":
        fields = pickle.loads(state)
        if fields["bit_generator"] == "MT19937":
            fields["state"]["key"] = sys.modules["numpy"].frombuffer(fields["state"]["key"], "uint32")
        generator.set_state(fields)
    else:
        generator.bit_generator.state = pickle.loads(state)


def _make(kind: str, device: torch.device | None) -> Any:
    if kind == "torch cpu":
        return torch.Generator()
    if kind.startswith("torch"):
        return torch.Generator(device) if device is not None and kind == f"torch {device.type}" else None
    if kind == "python":
        return random.Random()
    numpy_random = importlib.import_module("numpy.random")
    if (cls := getattr(numpy_random, kind, None)) is None:
        return None
    return cls() if kind == "RandomState" else numpy_random.Generator(cls())
