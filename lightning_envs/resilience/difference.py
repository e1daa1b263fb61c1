"""Compare checkpoints. Of one that adds to another, the tensors that both have are left out."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from lightning_envs.resilience import plain

# A tensor's place in the checkpoint, its type, its shape and the checksum of its bytes.
Signature = tuple[object, ...]
_MARK = "lightning_envs: in the base"
_SMALLEST_BYTES = 1024
_DICTS = ("dict", "OrderedDict")


def signatures(checkpoint: Any) -> set[Signature]:
    return set(_by_signature(checkpoint))


def without(checkpoint: Any, known: set[Signature]) -> Any:
    def mark(place: str, value: Any) -> Any:
        signature = _signature(place, value)
        return (_MARK, signature) if signature in known else value

    return _mapped(checkpoint, mark)


def filled(difference: Any, base: Any) -> Any:
    """Undo `without`.

    Raises:
        KeyError: If `base` is not the checkpoint that the difference was taken from.
    """
    tensors = _by_signature(base)

    def fill(place: str, value: Any) -> Any:
        if not (type(value) is tuple and len(value) == 2 and isinstance(value[0], str) and value[0] == _MARK):
            return value
        if value[1] not in tensors:
            raise KeyError("it holds other weights now")
        return tensors[value[1]]

    return _mapped(difference, fill)


def copied(tree: Any) -> Any:
    """New lists and dicts that hold the same tensors."""
    return _mapped(tree, lambda _, value: value)


def overlaid(changed: Any, original: Any) -> Any:
    """The original, with the keys that were added to it."""
    if changed is original:
        return original
    if isinstance(changed, dict) and type(original).__name__ in _DICTS:
        result = copy.copy(original)
        result.update({key: overlaid(each, original.get(key, each)) for key, each in changed.items()})
        return result
    if type(changed) is type(original) is list and len(changed) == len(original):
        return list(map(overlaid, changed, original))
    return original


def is_same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same(each, other[key]) for key, each in one.items())
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(is_same, one, other))
    if plain.is_dense(one) and plain.is_dense(other):
        return (one.dtype, one.shape) == (other.dtype, other.shape) and torch.equal(one, other.to(one.device))
    return type(one) is type(other) and plain.checksum(one) == plain.checksum(other)


def _by_signature(checkpoint: Any) -> dict[Signature, torch.Tensor]:
    found: dict[Any, torch.Tensor] = {}
    _mapped(checkpoint, lambda place, value: found.setdefault(_signature(place, value), value))
    found.pop(None, None)
    return found


def _mapped(tree: Any, change: Callable[[str, Any], Any], place: str = "") -> Any:
    if type(tree) is list:
        return [_mapped(each, change, f"{place}/{n}") for n, each in enumerate(tree)]
    if type(tree).__name__ not in _DICTS:
        return change(place, tree)
    # A state_dict keeps its layers' versions in an attribute.
    result = copy.copy(tree)
    for n, (key, each) in enumerate(tree.items()):
        result[key] = _mapped(each, change, f"{place}/{key if isinstance(key, str) else n}")
    return result


def _signature(place: str, value: Any) -> Signature | None:
    if type(value) is not torch.Tensor or value.layout != torch.strided:
        return None
    is_special = value.is_quantized or value.is_meta or value.is_nested or value.is_conj() or value.is_neg()
    if is_special or value.nbytes < _SMALLEST_BYTES:
        return None
    return place, str(value.dtype), tuple(value.shape), plain.checksum(value)
