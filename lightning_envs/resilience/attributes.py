"""Find what a script keeps in its objects' attributes. None of the script's code runs meanwhile."""

import contextlib
import functools
import logging
import sys
import sysconfig
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_envs.resilience import torch_internals

# The name of a root, and then the attribute names, keys and indices that lead from it.
Path = tuple[str | int, ...]
Roots = Mapping[str, object]

SCALARS = (type(None), bool, int, float, complex, str, bytes)
CONTAINERS = (list, tuple, set, frozenset, deque, dict, OrderedDict, defaultdict)
# A longer list or dict is data, not structure. So are the items past a root's first few thousand.
MOST_ITEMS = 100
_MOST_ITEMS_A_ROOT = 2_000
_MOST_SLOTS_A_ROOT = 100_000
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
        queue, slots_left, items_left = deque([Slot((name,), root, True)]), _MOST_SLOTS_A_ROOT, _MOST_ITEMS_A_ROOT
        while queue and slots_left > 0:
            path, holder, is_writable = queue.popleft()
            is_data = len(path) > 1 and type(holder) in CONTAINERS and path[-1] not in torch_internals.MODULE_TABLES
            if is_data and items_left <= 0:
                continue
            items = items_of(holder)
            slots_left, items_left = slots_left - len(items), items_left - len(items) * is_data
            is_writable = is_writable and not issubclass(type(holder), tuple | type | FunctionType)
            # A global that is another library's object is most likely a tracker or a writer.
            is_near = is_writable and (len(path) > 1 or type(root) is not dict)
            for key, value in items:
                yield Slot((*path, key), value, is_writable)
                if type(value) in SCALARS or name in shallow or id(value) in seen:
                    continue
                if _is_worth_opening(value, is_near):
                    seen.add(id(value))
                    queue.append(Slot((*path, key), value, is_writable and _is_familiar(type(value))))


def globals_of(*objects: object) -> dict[str, object]:
    """The globals of the script's modules that define the objects' classes, as roots."""
    names = sorted(filter(_is_scripts, {"__main__", *(type(each).__module__ for each in objects)}))
    # A spawned worker knows the script under another name.
    return {name.replace("__mp_main__", "__main__"): vars(sys.modules[name]) for name in names}


def get(roots: Roots, path: Path) -> Any:
    """Raises LookupError if the path leads nowhere."""
    try:
        return functools.reduce(lambda holder, key: _parts(holder)[key], path, roots)
    except TypeError as error:
        raise LookupError(path) from error


def find(roots: Roots, path: Path) -> Any:
    """None if the path leads nowhere."""
    try:
        return get(roots, path)
    except LookupError:
        return None


def peek(roots: Roots, path: Path) -> Any:
    """As `find`, but it adds no key to a defaultdict on the way."""
    for end in range(1, len(path)):
        if issubclass(type(holder := find(roots, path[:end])), dict) and not dict.__contains__(holder, path[end]):
            return None
    return find(roots, path)


def put(roots: Roots, path: Path, value: object) -> bool:
    """Tell whether the path led to a place for the value."""
    try:
        _parts(get(roots, path[:-1]))[path[-1]] = value
    except (LookupError, TypeError):
        return False
    return True


def _parts(holder: Any) -> Any:
    cls = type(holder)
    if issubclass(cls, list | tuple | dict):
        return holder
    if cls is FunctionType:
        with contextlib.suppress(ValueError):
            return dict(enumerate(cell.cell_contents for cell in holder.__closure__ or ()))
    # A proxy's `__dict__` may be a property that raises anything.
    with contextlib.suppress(Exception):
        return vars(holder) if issubclass(cls, type) else object.__getattribute__(holder, "__dict__")
    return {}


def items_of(holder: Any) -> list[tuple[str | int, Any]]:
    parts = _parts(holder)
    if isinstance(parts, list | tuple):
        return list(enumerate(list.__iter__(parts) if isinstance(parts, list) else tuple.__iter__(parts)))
    # Copied in one call, since a thread may be changing it.
    items = list(dict.items(parts) if isinstance(parts, dict) else parts.items())
    if issubclass(type(holder), torch.nn.Module):
        # Most of a module's attributes are empty tables of hooks.
        return [(key, value) for key, value in items if not (key[0] == "_" and type(value) in CONTAINERS and not value)]
    return [(key, value) for key, value in items if type(key) is int or (type(key) is str and key[:2] != "__")]


def _is_worth_opening(value: Any, is_near: bool) -> bool:
    """Another library's object is opened if the script's holds it, or if it may be a transform or a dataset."""
    cls = type(value)
    if cls in CONTAINERS:
        is_of_parts = cls in (list, dict, OrderedDict) and issubclass(type(first(value)), Dataset | torch.nn.Module)
        return is_of_parts or (0 < len(value) <= MOST_ITEMS and issubclass(cls, list | tuple | dict))
    if issubclass(cls, list | tuple | dict):
        return next(base for base in (list, tuple, dict) if issubclass(cls, base)).__len__(value) <= MOST_ITEMS
    if issubclass(cls, type | FunctionType):
        return _is_scripts(value.__module__)
    if issubclass(cls, ModuleType | torch.Tensor | logging.Logger) or torch_internals.is_loader_iterator(cls):
        return False
    return is_near or _is_familiar(cls) or callable(value) or hasattr(cls, "__getitem__")


def first(container: Any) -> Any:
    return next(iter(container.values() if isinstance(container, dict) else container), None)


def _is_familiar(cls: type) -> bool:
    return issubclass(cls, CONTAINERS + _STRUCTURE) or _is_scripts(cls.__module__)


def _is_scripts(module: object) -> bool:
    return isinstance(module, str) and module in sys.modules and _is_outside_libraries(module)


@functools.lru_cache(maxsize=1000)
def _is_outside_libraries(module: str) -> bool:
    file = getattr(sys.modules[module], "__file__", None)
    if module.partition(".")[0] == __name__.partition(".")[0]:
        return False
    return module == "__main__" if file is None else not (file.startswith(_LIBRARIES) or "-packages" in file)
