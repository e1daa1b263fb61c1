"""Lightning loads a checkpoint to the CPU. A tensor that the script kept on its GPU, and saved itself, must go back."""

import contextlib
import gc
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from torch.optim import Optimizer

from lightning_envs.resilience import attributes, torch_internals
from lightning_envs.resilience.attributes import Path, Roots, Slot

_CPU = torch.device("cpu")
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_TAKE_STORAGES = ("cpu", "cuda")


def paths_on(device: torch.device, slots: Iterable[Slot]) -> list[Path]:
    """But for parameters and buffers, which move with their module."""
    if device.type == _CPU.type:
        return []
    own = (slot for slot in slots if slot.is_writable and slot.path[-2] not in torch_internals.MODULE_TABLES)
    return [path for slot in own for path in _tensors_at(slot, device)]


@contextlib.contextmanager
def returning_to(device: torch.device, roots: Roots, slots: Iterable[Slot], paths: list[Path]) -> Iterator[None]:
    """Surround a load. What it leaves alone stays where it is, since the script may act on finding it there."""
    before = [attributes.peek(roots, path) for path in paths]
    # A slice of a dataset must not take the dataset along.
    older = {_storage(slot.value) for slot in slots}
    yield
    after = ((path, old, attributes.peek(roots, path)) for path, old in zip(paths, before, strict=True))
    loaded = {path: new for path, old, new in after if new is not old and _is_on(_CPU, new)}
    storages = map(_storage, loaded.values() if device.type in _TAKE_STORAGES else ())
    own = {each for each in storages if each is not None and each not in older}
    # A parameter that was there before is a module's, and a copy would not be trained.
    others = {each for each in loaded.values() if type(each) is torch.Tensor and _storage(each) not in own}
    copies = {each: _copy(each, device) for each in others}
    for path, tensor in loaded.items():
        if tensor in copies:
            attributes.put(roots, path, copies[tensor])
    if own:
        _move(own, device)


def _copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)


def _move(storages: set[torch.UntypedStorage], device: torch.device) -> None:
    """In place, for all their tensors and those tensors' optimizers. A hook may have left them anywhere."""
    copies: dict[object, Any] = {
        each: _copy(torch.empty(0, dtype=torch.uint8, device=_CPU).set_(each), device).untyped_storage()
        for each in storages
    }
    alive: list[Any] = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor | Optimizer)]
    moving = {each for each in alive if _storage(each) in copies}
    for tensor in moving:
        empty = torch.empty(0, dtype=tensor.dtype, device=device)
        tensor.data = empty.set_(copies[_storage(tensor)], tensor.storage_offset(), tensor.shape, tensor.stride())
    for optimizer in (each for each in alive if isinstance(each, Optimizer)):
        if any(moving.intersection(group["params"]) for group in vars(optimizer).get("param_groups", ())):
            # This puts its state where its parameters are.
            optimizer.load_state_dict(optimizer.state_dict())


def _storage(value: Any) -> torch.UntypedStorage | None:
    """Of a tensor on the CPU that a storage and strides describe."""
    # A sparse tensor has no storage, and neither has one that a function transform has wrapped.
    with contextlib.suppress(RuntimeError):
        if _is_on(_CPU, value) and not (value.is_quantized or value.is_nested or value.is_conj() or value.is_neg()):
            return cast(torch.UntypedStorage, value.untyped_storage())
    return None


def _tensors_at(slot: Slot, device: torch.device) -> list[Path]:
    """A long list or dict has no slots for its items, and a copy of a model's weights is one."""
    path, value, _ = slot
    if type(value) not in (list, dict, OrderedDict) or len(value) <= attributes.MOST_ITEMS:
        return [path] * _is_on(device, value)
    if type(attributes.first(value)) not in _TENSORS:
        return []
    return [(*path, key) for key, item in attributes.items_of(value) if _is_on(device, item)]


def _is_on(device: torch.device, value: Any) -> bool:
    return type(value) in _TENSORS and value.device == device
