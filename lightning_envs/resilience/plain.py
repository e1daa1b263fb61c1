"""Plain values: numbers, text, tensors, arrays, and containers and records of them. They can be saved and compared."""

import ctypes
import dataclasses
import math
import sys
import zlib
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import torch

from lightning_envs.resilience import attributes, torch_internals
from lightning_envs.resilience.attributes import CONTAINERS, SCALARS, Path, Roots

_MOST_BYTES = 2**28
# How many items of a large value are looked at to notice a change.
_SAMPLES = 10_000


def values(roots: Roots, paths: Iterable[Path]) -> dict[Path, Any]:
    """Those of the values that are plain, up to 256 MiB in all."""
    found, room = {}, float(_MOST_BYTES)
    for path in paths:
        try:
            value = attributes.get(roots, path)
            if (size := _size(value, room)) <= room:
                found[path], room = value, room - size
        except (LookupError, RecursionError):
            continue
    return found


def fill(target: Any, value: Any) -> bool:
    """Give `target` the content of `value`, for whoever else refers to it or shares its memory. Tell if that fits."""
    if is_dense(target) and is_dense(value) and (target.shape, target.dtype) == (value.shape, value.dtype):
        if checksum(target) != checksum(value):
            with torch.inference_mode(target.is_inference()):
                target.detach().copy_(value)
    elif _is_array(target) and _is_array(value) and (target.shape, target.dtype) == (value.shape, value.dtype):
        if not (target.ndim and target.flags.writeable):
            return False
        target[...] = value
    elif type(target) is type(value) is list:
        target[:] = value
    elif type(target) is type(value) and isinstance(target, dict | set):
        target.clear()
        target.update(value)
    else:
        return False
    return True


def checksum(value: Any, start: int = 0) -> int:
    """A CRC of the plain parts of a value, which is the same in every process."""
    if is_dense(value):
        for chunk in torch_internals.tensor_chunks(value):
            start = zlib.crc32(chunk, start)
        return start
    if _is_array(value):
        return zlib.crc32(value.tobytes(), start)
    if type(value) in SCALARS:
        return zlib.crc32(value if isinstance(value, bytes) else ascii(value).encode(), start)
    if dataclasses.is_dataclass(value):
        value = _fields(value)
    if isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            start = checksum(item, start)
    return start


def mark(value: Any) -> tuple[int, object]:
    """The value's identity, and enough of its content to notice a change. Keeps no object alive."""
    cls = type(value)
    if cls in SCALARS:
        return 0, repr(value) if cls in (float, complex) else value
    if cls is torch.Tensor:
        return id(value), torch_internals.version(value)
    if _is_array(value):
        return id(value), checksum(value.flat[:: value.size // _SAMPLES + 1]) if value.ndim else value.item()
    if cls in CONTAINERS:
        items = value[:: len(value) // _SAMPLES + 1] if cls is list else islice(value, _SAMPLES)
        # A small dict is opened, and its values have marks of their own.
        is_large_dict = isinstance(value, dict) and len(value) > attributes.MOST_ITEMS
        return id(value), (
            len(value),
            hash(tuple(map(id, islice(value.values(), _SAMPLES) if is_large_dict else items))),
        )
    if type(cls).__module__ == "_ctypes" and ctypes.sizeof(value) <= _SAMPLES:
        # What multiprocessing shares with a loader's workers.
        return id(value), bytes(value)
    return id(value), None


def sample(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().flatten()[:16]


def is_dense(value: object) -> bool:
    """Tell an ordinary tensor from a lazy, sharded, sparse or nested one."""
    return (
        isinstance(value, torch.Tensor)
        and type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_meta or value.is_nested)
    )


def _is_array(value: Any) -> bool:
    cls = type(value)
    return cls.__module__ == "numpy" and hasattr(cls, "tobytes") and not value.dtype.hasobject


def _fields(record: Any) -> list[Any]:
    return [getattr(record, field.name, None) for field in dataclasses.fields(record)]


def _size(value: Any, room: float) -> float:
    """Infinite for what is not plain."""
    cls = type(value)
    if cls in SCALARS:
        return sys.getsizeof(value)
    if cls is torch.Tensor and is_dense(value):
        return float(value.untyped_storage().nbytes())
    if _is_array(value):
        return float(value.nbytes)
    is_record = dataclasses.is_dataclass(cls) or issubclass(cls, tuple)
    if is_record and getattr(sys.modules.get(cls.__module__), cls.__qualname__, None) is cls:
        value = value if isinstance(value, tuple) else _fields(value)
    elif cls not in CONTAINERS or not isinstance(getattr(value, "default_factory", None), type | None):
        return math.inf
    size = 0.0
    for item in value.items() if isinstance(value, dict) else value:
        if (size := size + _size(item, room - size)) > room:
            break
    return size
