"""Lightning loads a checkpoint to the CPU. A tensor that the script kept on its GPU, and saved itself, must go back."""

import contextlib
import gc
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from lightning_envs.resilience import attributes, torch_internals
from lightning_envs.resilience.attributes import Path, Roots, Slot

_CPU = torch.device("cpu")
_TENSORS = (torch.Tensor, torch.nn.Parameter)
_Memory = torch.UntypedStorage | torch.Tensor


def paths_on(device: torch.device, slots: Iterable[Slot]) -> list[Path]:
    """But for parameters and buffers, which move with their module."""
    if device.type == _CPU.type:
        return []
    own = (slot for slot in slots if slot.is_writable and slot.path[-2] not in torch_internals.MODULE_TABLES)
    return [path for slot in own for path in _tensors_at(slot, device)]


@contextlib.contextmanager
def returning_to(device: torch.device, roots: Roots, paths: list[Path]) -> Iterator[None]:
    """Surround a load. What it leaves alone stays where it is, since the script may act on finding it there."""
    before = [attributes.peek(roots, path) for path in paths]
    yield
    after = (attributes.peek(roots, path) for path in paths)
    if loaded := [new for old, new in zip(before, after, strict=True) if new is not old and _is_on(_CPU, new)]:
        _move(loaded, device)


def _move(tensors: list[torch.Tensor], device: torch.device) -> None:
    """In place, and with their views and optimizers. A hook may have left those anywhere, as in a closure."""
    alive = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor | Optimizer)]
    memories = {_memory(each) for each in tensors}
    moving = {each for each in (*tensors, *alive) if _is_on(_CPU, each) and _memory(each) in memories}
    copies = {each: _copy(each, device) for each in memories}
    for tensor in moving:
        copy = copies[_memory(tensor)]
        if isinstance(copy, torch.UntypedStorage):
            empty = torch.empty(0, dtype=tensor.dtype, device=device)
            copy = empty.set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())
        tensor.data = copy
    for optimizer in (each for each in alive if isinstance(each, Optimizer)):
        if any(moving.intersection(group["params"]) for group in vars(optimizer).get("param_groups", ())):
            # This puts its state where its parameters are.
            optimizer.load_state_dict(optimizer.state_dict())


def _memory(tensor: torch.Tensor) -> _Memory:
    """What it has in common with its views. The tensor itself, if a storage and strides do not describe it."""
    # A sparse tensor has no storage, and neither has one that a function transform has wrapped.
    with contextlib.suppress(RuntimeError):
        if not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()):
            return tensor.untyped_storage()
    return tensor


def _copy(memory: _Memory, device: torch.device) -> _Memory:
    if isinstance(memory, torch.Tensor):
        return memory.detach().to(device, copy=True)
    return torch.empty(0, dtype=torch.uint8, device=_CPU).set_(memory).to(device, copy=True).untyped_storage()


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
