"""Classes that are found through entry points, or in one of our own folders."""

import functools
import pkgutil
import sys
import warnings
from collections.abc import Callable
from importlib import import_module, metadata
from typing import Any, TypeVar

T = TypeVar("T")

LAUNCHERS = "lightning_envs.launchers"
ENVIRONMENTS = "lightning_envs.environments"
SCHEDULERS = "lightning_envs.schedulers"


class Plugins:
    """Scans the installed packages once, and loads each entry point once."""

    def __init__(self) -> None:
        self.faults: list[str] = []
        self._loaded: dict[tuple[str, str, str], Any] = {}

    @functools.cached_property
    def entries(self) -> dict[str, list[metadata.EntryPoint]]:
        """By group, in an order that does not depend on the path."""
        found = metadata.entry_points()
        return {
            group: sorted(found.select(group=group), key=lambda entry: (entry.name, entry.value))
            for group in (LAUNCHERS, ENVIRONMENTS, SCHEDULERS)
        }

    @functools.cached_property
    def outside(self) -> dict[str, list[metadata.EntryPoint]]:
        """Those of other packages."""
        return {group: [entry for entry in entries if not is_ours(entry)] for group, entries in self.entries.items()}

    def load(self, entry: metadata.EntryPoint, base_name: str, make: Callable[[Any], Any] = lambda cls: cls) -> Any:
        """Return what `make` makes of the class, or None. Each of Lightning's namespaces has a base of that name."""
        if not self.is_settled(entry):
            try:
                cls = entry.load()
                if not any(base.__name__ == base_name for base in getattr(cls, "__mro__", ())):
                    raise TypeError(f"{entry.value} is not a subclass of {base_name}")
                self._loaded[_key(entry)] = make(cls)
            except (Exception, SystemExit) as error:
                # A plugin that imports Lightning, whose hook asks for the plugin, gets another try afterwards.
                is_a_circle = isinstance(error, ImportError | AttributeError) and "partially initialized" in str(error)
                packages = ("lightning", "lightning_fabric", "pytorch_lightning", _module(entry))
                if not (is_a_circle and any(map(_is_loading, packages))):
                    self.discard(entry, error)
        return self._loaded.get(_key(entry))

    def is_settled(self, entry: metadata.EntryPoint) -> bool:
        return _key(entry) in self._loaded

    def discard(self, entry: metadata.EntryPoint, error: BaseException) -> None:
        self._loaded[_key(entry)] = None
        self.faults.append(
            f"Skipping the broken entry point {entry.name!r} of {entry.group} ({entry.value}): {error!r}"
        )
        warnings.warn(self.faults[-1], stacklevel=2)


def is_ours(entry: metadata.EntryPoint) -> bool:
    return _module(entry).partition(".")[0] == "lightning_envs"


def own_classes(package: str, base: type[T]) -> dict[str, type[T]]:
    """The subclasses of `base` in one of our folders, by the name of their file."""
    names = (module.name for module in pkgutil.iter_modules(import_module(package).__path__))
    return {
        name: cls
        for name in names
        for cls in vars(import_module(f"{package}.{name}")).values()
        if isinstance(cls, type) and base in cls.__mro__[1:] and cls.__module__ == f"{package}.{name}"
    }


def _key(entry: metadata.EntryPoint) -> tuple[str, str, str]:
    return entry.group, entry.name, entry.value


def _module(entry: metadata.EntryPoint) -> str:
    return entry.value.partition(":")[0].strip()


def _is_loading(module: str) -> bool:
    return bool(getattr(getattr(sys.modules.get(module), "__spec__", None), "_initializing", False))
