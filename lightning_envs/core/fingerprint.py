"""What tells one fit from another without looking at its weights."""

import json
import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from itertools import islice
from numbers import Integral, Real
from typing import Any

from lightning_envs.core import files, program

TEXTS = "text hyperparameter"
_DEEPEST = 8
# A vocabulary may be among the hyperparameters.
_MOST_TEXTS = 1000
_SUBSETS = ("Subset", "SubsetRandomSampler")
_STAMP = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|\btmp\w{8}\b|[0-9]([-_:.T ]?[0-9]){5,}")


def numbers(module: object) -> dict[str, float]:
    """The numeric hyperparameters, by their dotted names. Text is left out: it holds paths and timestamps."""
    return dict(_numbers("", getattr(module, "hparams", None)))


def texts(module: object) -> dict[str, str]:
    """Digests of the hyperparameters that are text, less their timestamps. One may be long, or a secret."""
    found = ((name, each) for name, each in _leaves("", getattr(module, "hparams", None), 0) if isinstance(each, str))
    return {name: files.digest(without_stamps(each), length=8) for name, each in islice(found, _MOST_TEXTS)}


def parameters(module: Any) -> dict[str, list[int] | None]:
    """The shapes by name. A lazy parameter has none yet."""
    return {
        name: None if "Uninitialized" in type(each).__name__ else list(each.shape)
        for name, each in module.named_parameters()
    }


def optimizers(built: Iterable[Any]) -> dict[str, object]:
    """Their classes and numeric settings, before any step or scheduler has changed those."""
    found: dict[str, object] = {}
    for n, optimizer in enumerate(built):
        found[f"{n}"] = type(optimizer).__name__
        for m, group in enumerate(optimizer.param_groups):
            settings = {name: value for name, value in group.items() if name != "params"}
            # A scheduler has already set `lr`, perhaps from the number of epochs, which may be raised later.
            settings["lr"] = settings.pop("initial_lr", settings.get("lr"))
            for name, value in settings.items():
                is_scalar_tensor = getattr(value, "ndim", None) == 0
                found.update(_numbers(f"{n}.{m}.{name}", float(value) if is_scalar_tensor else value))
    return found


def of_outputs(names: Iterable[object]) -> str:
    return files.digest([re.sub(r"version_[0-9]+", "", without_stamps(str(name))) for name in names], length=8)


def of_data(source: Any, datamodule: Any) -> str:
    """What tells one fold of a data set from another: a loader's indices, or a data module's whole numbers."""
    parts: list[Any] = [getattr(source, name, None) for name in ("dataset", "sampler")]
    indices = [str(each.indices[:100]) for each in parts if type(each).__name__ in _SUBSETS]
    settings = {name: value for name, value in getattr(datamodule, "__dict__", {}).items() if type(value) is int}
    return files.digest(indices, settings, length=8)


def without_stamps(path: str) -> str:
    """The path less its dates, times, UUIDs and temporary names."""
    return _STAMP.sub("*", path)


def differences(then: Mapping[str, Any], now: Mapping[str, Any], *parts: str) -> list[str]:
    """Say how two descriptions of a fit differ, in the given parts or in all that both have."""
    found = []
    for part in parts or now:
        if part not in then or part not in now or json.dumps(then[part]) == json.dumps(now[part]):
            continue
        old, new = then[part], now[part]
        if isinstance(new, dict):
            names = [name for name in {**old, **new} if json.dumps(old.get(name)) != json.dumps(new.get(name))]
            for name in names[:3]:
                change = "has changed" if part == TEXTS else f"is {new.get(name)}, and was {old.get(name)}"
                found.append(f"{part} {name} {change}")
        elif part == "arguments":
            added = [word for word in program.command_line() if program.discreet(word) not in old]
            gone = [word for word in old if word not in new]
            found.append(f"the command line has {' '.join(added) or 'nothing'!r} for {' '.join(gone) or 'nothing'!r}")
        else:
            found.append(f"the {part} is {new}, and was {old}")
    return found


def _numbers(name: str, value: object) -> Iterator[tuple[str, float]]:
    for place, each in _leaves(name, value, 0):
        if isinstance(each, Real):
            yield place, int(each) if isinstance(each, Integral) else float(each)


def _leaves(name: str, value: object, depth: int) -> Iterator[tuple[str, object]]:
    if isinstance(value, Real | str):
        yield name, value
    elif depth < _DEEPEST:
        for key, item in _children(value):
            yield from _leaves(f"{name}.{key}" if name else str(key), item, depth + 1)


def _children(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, Namespace) or type(value).__name__ == "SimpleNamespace":
        yield from vars(value).items()
    elif is_dataclass(value):
        yield from ((field.name, getattr(value, field.name, None)) for field in fields(value))
    elif isinstance(value, Mapping | Sequence) and not isinstance(value, str | bytes):
        for key in value if isinstance(value, Mapping) else range(len(value)):
            # OmegaConf raises for a value that is missing or cannot be resolved.
            try:
                yield key, value[key]
            except Exception:
                continue
