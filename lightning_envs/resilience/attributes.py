"""Find what a script keeps in its objects' attributes, notice changes to it, and put plain values back."""

import contextlib
import functools
import sys
import sysconfig
import zlib
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_envs.resilience import torch_internals

# The name of a root, and then the attribute names, keys and indices that lead from it.
Path = tuple[str | int, ...]
Roots = Mapping[str, object]

MOST_BYTES = 2**28
_MOST_SLOTS_A_ROOT = 100_000
# A longer list or dict is data, not structure.
_MOST_ITEMS = 100
_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS = (list, tuple, set, frozenset, deque, dict, OrderedDict, defaultdict)
_STRUCTURE = (torch.nn.Module, Dataset, Sampler, DataLoader, Namespace, SimpleNamespace)
_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Slot(NamedTuple):
    path: Path
    value: Any
    # Only the script's objects and torch's lead here. Another library's state is not ours to overwrite.
    is_writable: bool


def walk(roots: Roots, shallow: Collection[str] = ()) -> Iterator[Slot]:
    """Visit the attributes and items below the roots, nearest first. Of the `shallow` roots, only their own."""
    seen = {id(root) for root in roots.values()}
    for name, root in roots.items():
        queue, budget = deque([Slot((name,), root, True)]), _MOST_SLOTS_A_ROOT
        while queue and budget > 0:
            path, holder, is_writable = queue.popleft()
            items = _items(holder)
            budget -= len(items)
            is_writable = is_writable and not issubclass(type(holder), tuple | type | FunctionType)
            for key, value in items:
                yield Slot((*path, key), value, is_writable)
                if type(value) in _SCALARS or name in shallow or id(value) in seen:
                    continue
                if _is_worth_opening(value, is_writable):
                    seen.add(id(value))
                    queue.append(Slot((*path, key), value, is_writable and _is_familiar(type(value))))


def globals_of(*objects: object) -> dict[str, object]:
    """The globals of the script's modules that define the objects' classes, as roots."""
    names = sorted({"__main__", *(type(each).__module__ for each in objects)})
    # A spawned worker knows the script under another name.
    return {name.replace("__mp_main__", "__main__"): vars(sys.modules[name]) for name in names if _is_scripts(name)}


def get(roots: Roots, path: Path) -> Any:
    """Raises LookupError if the path leads nowhere."""
    return functools.reduce(lambda holder, key: _parts(holder)[key], path, roots)


def put(roots: Roots, path: Path, value: object) -> bool:
    """Tell whether the path led to a place for the value."""
    try:
        _parts(get(roots, path[:-1]))[path[-1]] = value
    except (LookupError, TypeError):
        return False
    return True


def marks(slots: Iterable[Slot]) -> dict[Path, tuple[object, bool]]:
    """Enough of each value to notice a change, and whether it is writable. Keeps no object alive."""
    return {slot.path: (_mark(slot.value), slot.is_writable) for slot in slots}


def changes(before: Mapping[Path, tuple[object, bool]], after: Mapping[Path, tuple[object, bool]]) -> dict[Path, bool]:
    """The outermost paths whose marks differ, and whether each is writable."""
    changed = {path: is_writable for path, (mark, is_writable) in after.items() if before.get(path, (path,))[0] != mark}
    return {path: changed[path] for path in changed if not any(path[:end] in changed for end in range(len(path)))}


def plain_values(roots: Roots, paths: Iterable[Path]) -> dict[Path, Any]:
    """Those of the values that are only numbers, text, tensors, arrays and containers of them, up to MOST_BYTES."""
    found, room = {}, float(MOST_BYTES)
    for path in paths:
        try:
            value = get(roots, path)
            if (size := _plain_size(value, room)) <= room:
                found[path], room = value, room - size
        except (LookupError, RecursionError):
            continue
    return found


def checksum(value: Any, start: int = 0) -> int:
    """A CRC of the plain parts of a value, which is the same in every process."""
    if isinstance(value, torch.Tensor):
        is_dense = value.layout is torch.strided and not value.is_nested and not value.is_meta
        return checksum(torch_internals.tensor_bytes(value), start) if is_dense else start
    if _is_array(value):
        return zlib.crc32(value.tobytes(), start)
    if isinstance(value, _SCALARS):
        return zlib.crc32(value if isinstance(value, bytes) else ascii(value).encode(), start)
    if isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            start = checksum(item, start)
    return start


def _parts(holder: Any) -> Any:
    cls = type(holder)
    if issubclass(cls, list | tuple | dict):
        return holder
    if cls is FunctionType:
        with contextlib.suppress(ValueError):
            return dict(enumerate(cell.cell_contents for cell in holder.__closure__ or ()))
    with contextlib.suppress(AttributeError):
        # Past any `__getattr__`, so that none of the script's code runs.
        return vars(holder) if issubclass(cls, type) else object.__getattribute__(holder, "__dict__")
    return {}


def _items(holder: Any) -> list[tuple[str | int, Any]]:
    parts = _parts(holder)
    if isinstance(parts, list | tuple):
        return list(enumerate(parts))
    # Copied in one call, since a thread may be changing it.
    items = list(dict.items(parts) if isinstance(parts, dict) else parts.items())
    return [(key, value) for key, value in items if type(key) is int or (type(key) is str and key[:2] != "__")]


def _is_worth_opening(value: Any, is_near: bool) -> bool:
    """Another library's object is opened if the script's holds it, or if it may be a transform or a dataset."""
    cls = type(value)
    if issubclass(cls, list | tuple | dict):
        is_of_datasets = cls is list and bool(value) and issubclass(type(value[0]), Dataset)
        return is_of_datasets or 0 < len(value) <= _MOST_ITEMS
    if issubclass(cls, type | FunctionType):
        return _is_scripts(value.__module__)
    if issubclass(cls, ModuleType | torch.Tensor) or torch_internals.is_loader_iterator(cls):
        return False
    return is_near or _is_familiar(cls) or callable(value) or hasattr(cls, "__getitem__")


def _is_familiar(cls: type) -> bool:
    return issubclass(cls, _CONTAINERS + _STRUCTURE) or _is_scripts(cls.__module__)


@functools.lru_cache(maxsize=1000)
def _is_scripts(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None)
    if module.partition(".")[0] == __name__.partition(".")[0]:
        return False
    return module == "__main__" if file is None else not (file.startswith(_LIBRARIES) or "-packages" in file)


def _is_array(value: Any) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "tobytes") and not value.dtype.hasobject


def _mark(value: Any) -> object:
    cls = type(value)
    if cls in _SCALARS:
        return value if cls not in (float, complex) else repr(value)
    if issubclass(cls, torch.Tensor):
        return id(value), None if isinstance(value, torch.nn.Parameter) else torch_internals.version(value)
    if _is_array(value):
        return id(value), checksum(value.flat[:: value.size // 10_000 + 1])
    if cls is list and len(value) > _MOST_ITEMS:
        return id(value), len(value), hash(tuple(map(id, value[:: len(value) // 10_000 + 1])))
    if cls in _CONTAINERS:
        return id(value), len(value), hash(tuple(map(id, islice(value, _MOST_ITEMS))))
    return (id(value),)


def _plain_size(value: Any, room: float) -> float:
    """Infinite for what is not plain."""
    cls = type(value)
    if cls in _SCALARS:
        return sys.getsizeof(value)
    if cls is torch.Tensor and value.layout is torch.strided:
        return float(value.untyped_storage().nbytes())
    if _is_array(value):
        return float(value.nbytes)
    if cls not in _CONTAINERS or not isinstance(getattr(value, "default_factory", None), type | None):
        return float("inf")
    size = 0.0
    for item in value.items() if isinstance(value, dict) else value:
        if (size := size + _plain_size(item, room - size)) > room:
            break
    return size
