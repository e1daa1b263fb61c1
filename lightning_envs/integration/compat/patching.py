"""Check that Lightning has the names that we rely on, and wrap its functions."""

import contextlib
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from lightning_envs.core import settings

# Receives the original function, then the call's own arguments.
Around = Callable[..., Any]

START_CHILDREN = "strategies.launchers.subprocess_script:_SubprocessScriptLauncher._call_children_scripts"
_MARK = "_lightning_envs_wrapped"
_NAME = operator.attrgetter("__name__")


class UnknownLightning(Exception):
    """A name that we rely on is gone."""


class Replacement(NamedTuple):
    """For a function that runs many times a step. It is spared the check for `off`, so it must be harmless then."""

    make: Callable[[Callable[..., Any]], Callable[..., Any]]


def lookup(package: str, path: str) -> tuple[Any, str]:
    """Resolve `module:Class.name` or `module:name` to the object that holds the name, and the name."""
    module, _, attributes = path.partition(":")
    *owners, name = attributes.split(".")
    owner: Any = sys.modules.get(f"{package}.{module}")
    for attribute in owners:
        owner = getattr(owner, attribute, None)
    if not hasattr(owner, name):
        raise UnknownLightning(f"{package}.{path} is gone")
    return owner, name


def check_state(package: str, path: str, names: tuple[str, ...]) -> None:
    """Instance attributes exist only on instances, so look for them in the class's code."""
    cls = getattr(*lookup(package, path))
    functions = [inspect.unwrap(f) for base in cls.__mro__ for f in vars(base).values() if inspect.isfunction(f)]
    if gone := set(names) - {name for function in functions for name in function.__code__.co_names}:
        raise UnknownLightning(f"{cls.__module__}.{cls.__name__} no longer has {', '.join(sorted(gone))}")


def is_wrapped(package: str, subject: str) -> bool:
    """Noted on Lightning's own module, since a wrapper lasts as long as that does."""
    return subject in getattr(sys.modules.get(package), _MARK, ())


def wrap_all(package: str, subject: str, arounds: Mapping[str, Around | Replacement]) -> None:
    """Wrap all of the functions, or none if one is missing."""
    for (owner, name), around in [(lookup(package, path), around) for path, around in arounds.items()]:
        original = getattr(owner, name)
        if isinstance(original, property):
            setattr(owner, name, property(_wrapped(original.fget, around)))
            continue
        wrapped = _wrapped(original, around)
        setattr(owner, name, wrapped)
        if isinstance(owner, ModuleType):
            _replace_copies(name, original, wrapped)
    vars(sys.modules[package]).setdefault(_MARK, set()).add(subject)


def _wrapped(original: Any, around: Around | Replacement) -> Callable[..., Any]:
    if isinstance(around, Replacement):
        return functools.wraps(original)(around.make(original))

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if settings.is_off() else around(original, *args, **kwargs)

    return wrapper


def _replace_copies(name: str, original: object, wrapped: object) -> None:
    """Lightning's modules have already imported the function by name."""
    for module_name, module in list(sys.modules.items()):
        if (
            module_name.startswith(("lightning", "pytorch_lightning"))
            and getattr(module, "__dict__", {}).get(name) is original
        ):
            setattr(module, name, wrapped)


@contextlib.contextmanager
def shadowing(instance: object, name: str, value: object) -> Iterator[None]:
    """Give one object an attribute of its own for a while."""
    own = {name: vars(instance)[name]} if name in vars(instance) else {}
    vars(instance)[name] = value
    try:
        yield
    finally:
        vars(instance).pop(name, None)
        vars(instance).update(own)


class _StandIn(NamedTuple):
    instance: object
    name: str
    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.instance, self.name)


def standing_in(instance: object, name: str, function: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """Shadow a method. A hook of the script's may pickle or copy the object meanwhile, and gets the real method."""
    return shadowing(instance, name, _StandIn(instance, name, function))


def inherits(cls: type, *names: str) -> bool:
    return not set(names).isdisjoint(map(_NAME, cls.__mro__))
