"""What tells one model from another without looking at its weights."""

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from numbers import Integral, Real

_DEEPEST = 8


def numbers(module: object) -> dict[str, float]:
    """The numeric hyperparameters, by their dotted names. Text is left out: it holds paths and timestamps."""
    return dict(_flatten("", getattr(module, "hparams", None), 0))


def _flatten(name: str, value: object, depth: int) -> Iterator[tuple[str, float]]:
    if isinstance(value, Real):
        yield name, int(value) if isinstance(value, Integral) else float(value)
    elif depth < _DEEPEST:
        for key, item in _children(value):
            yield from _flatten(f"{name}.{key}" if name else str(key), item, depth + 1)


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
