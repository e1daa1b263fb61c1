"""Environments that other packages register in our entry-point group."""

import functools
import warnings
from importlib.metadata import entry_points
from typing import Any

from lightning_envs.core.errors import LaunchError
from lightning_envs.launchers import detection


def find(mode: str) -> Any:
    """Return an instance of the first outside class that detects its launcher, or None."""
    for name, cls in list(_classes().items()):
        if mode not in ("auto", name):
            continue
        try:
            detected = cls.detect()
        except LaunchError:
            raise
        except Exception as error:
            _warn(name, error)
            del _classes()[name]
            continue
        if detected:
            return cls()
    if mode != "auto" and mode not in detection.READERS:
        raise LaunchError(
            f"LIGHTNING_ENVS={mode} was asked for, but that environment did not detect its launcher.\n"
            "Launch with it, or unset LIGHTNING_ENVS."
        )
    return None


def exists() -> bool:
    return bool(_classes())


@functools.cache
def _classes() -> dict[str, Any]:
    classes = {}
    for entry in sorted(entry_points(group=detection.ENVIRONMENTS_GROUP), key=lambda entry: entry.name):
        try:
            if entry.module.partition(".")[0] != "lightning_envs":
                cls = entry.load()
                if not any(base.__name__ == "ClusterEnvironment" for base in getattr(cls, "__mro__", ())):
                    raise TypeError(f"{entry.value} is not a subclass of ClusterEnvironment")
                classes[entry.name.lower()] = cls
        except Exception as error:
            _warn(entry.name, error)
    return classes


def _warn(name: str, error: Exception) -> None:
    warnings.warn(
        f"Skipping the broken entry point {name!r} of {detection.ENVIRONMENTS_GROUP}: {error!r}", stacklevel=2
    )
