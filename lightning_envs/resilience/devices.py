"""Lightning loads a checkpoint to the CPU. A tensor that the script kept on its GPU, and saved itself, must go back."""

import contextlib
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from lightning_envs.resilience import attributes, torch_internals
from lightning_envs.resilience.attributes import Path, Roots, Slot

_CPU = torch.device("cpu")


def paths_on(device: torch.device, slots: Iterable[Slot]) -> list[Path]:
    """But for parameters and buffers, which move with their module."""
    if device.type == _CPU.type:
        return []
    own = (slot for slot in slots if slot.is_writable and slot.path[-2] not in torch_internals.MODULE_TABLES)
    return [path for slot in own for path in _tensors_at(slot, device)]


@contextlib.contextmanager
def returning_to(device: torch.device, roots: Roots, paths: list[Path]) -> Iterator[None]:
    """Surround a load. What it leaves alone stays where it is, since the script may act on finding it there."""
    before = [_value(roots, path) for path in paths]
    yield
    moved: dict[torch.Tensor, torch.Tensor] = {}
    for path, old in zip(paths, before, strict=True):
        if (value := _value(roots, path)) is not old and _is_on(_CPU, value):
            if value not in moved:
                moved[value] = value.detach().to(device).requires_grad_(value.requires_grad)
            attributes.put(roots, path, moved[value])


def _tensors_at(slot: Slot, device: torch.device) -> list[Path]:
    """A long list or dict has no slots for its items, and a copy of a model's weights is one."""
    path, value, _ = slot
    if type(value) not in (list, dict, OrderedDict) or len(value) <= attributes.MOST_ITEMS:
        return [path] * _is_on(device, value)
    if type(attributes.first(value)) is not torch.Tensor:
        return []
    return [(*path, key) for key, item in attributes.items_of(value) if _is_on(device, item)]


def _is_on(device: torch.device, value: Any) -> bool:
    return type(value) is torch.Tensor and value.device == device


def _value(roots: Roots, path: Path) -> Any:
    try:
        return attributes.get(roots, path)
    except LookupError:
        return None
