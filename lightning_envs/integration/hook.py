"""Run our code right after Lightning's modules load.

Every program that imports torch runs this file, so it imports nothing that torch has not imported already.
"""

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_FABRIC_PACKAGES = ("lightning_fabric", "lightning.fabric")
_TRAINER_PACKAGES = ("pytorch_lightning", "lightning.pytorch")
_OMEGACONF = "omegaconf"
# Once its connector has loaded, so has everything else of the package that we touch.
_PACKAGE_OF = {
    **{f"{package}.connector": package for package in _FABRIC_PACKAGES},
    **{f"{package}.trainer.connectors.accelerator_connector": package for package in _TRAINER_PACKAGES},
    _OMEGACONF: _OMEGACONF,
}
# These call int() on the rank variables as they load.
_RANK_READERS = (*(f"{package}.utilities.rank_zero" for package in _FABRIC_PACKAGES), "torchmetrics.utilities.prints")

_listeners: list[Callable[[str], None]] = []


def autoload() -> None:
    """The `torch.backends` entry point. If it raised, torch would fail to import."""
    with contextlib.suppress(Exception):
        install()


def install() -> None:
    """Hook into Lightning, now or when it is imported. Only needed with TORCH_DEVICE_BACKEND_AUTOLOAD=0."""
    if not is_off() and not is_installed():
        _listen(_attach)


def is_off() -> bool:
    return os.environ.get("LIGHTNING_ENVS", "").strip().lower() == "off"


def is_installed() -> bool:
    return _attach in _listeners


def install_with_environments() -> None:
    """For a script that uses one of our classes: each of Lightning's namespaces must accept it, even if we are off."""
    if _register not in _listeners:
        _listen(_register)
    install()


def _register(package: str) -> None:
    if package != _OMEGACONF:
        from lightning_envs.integration import environments

        environments.register()


def _attach(package: str) -> None:
    if package == _OMEGACONF:
        from lightning_envs.integration import resolver

        resolver.offer()
    else:
        from lightning_envs.integration import patches

        patches.attach(package)


def _listen(listener: Callable[[str], None]) -> None:
    if not _listeners:
        sys.meta_path.insert(0, _Finder())
    _listeners.append(listener)
    for name, package in _PACKAGE_OF.items():
        if name in sys.modules:
            _notify(listener, package)


def _notify(listener: Callable[[str], None], package: str) -> None:
    try:
        listener(package)
    except Exception as error:
        warnings.warn(f"lightning_envs could not hook into {package}, and left it as it is: {error!r}", stacklevel=2)


@contextlib.contextmanager
def _hiding_unreadable_ranks() -> Iterator[None]:
    """Lightning would fail to import. A blank value stays unset, and the Trainer reports a bad one."""
    names = ("RANK", "LOCAL_RANK", "SLURM_PROCID") if is_installed() else ()
    hidden = {name: os.environ.pop(name) for name in names if not os.environ.get(name, "0").strip().isdecimal()}
    try:
        yield
    finally:
        os.environ.update({name: value for name, value in hidden.items() if value.strip()})


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _PACKAGE_OF and name not in _RANK_READERS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec: ModuleSpec | None = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        if module.__name__ in _RANK_READERS:
            with _hiding_unreadable_ranks():
                self._loader.exec_module(module)
            return
        self._loader.exec_module(module)
        for listener in list(_listeners):
            _notify(listener, _PACKAGE_OF[module.__name__])
