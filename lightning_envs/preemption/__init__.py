"""The targets of our entries in Lightning's `callbacks_factory` groups. Their paths are released, so they stay here."""

import threading
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

from lightning_envs.core.errors import LaunchError
from lightning_envs.integration import hook


def callbacks_for_pytorch_lightning() -> list[Any]:
    return _callbacks("pytorch_lightning", "for_pytorch_lightning")


def callbacks_for_lightning() -> list[Any]:
    return _callbacks("lightning.pytorch", "for_lightning")


def _callbacks(package: str, module: str) -> list[Any]:
    if hook.is_off():
        return []
    # Imported late: Lightning loads this file even if we are off.
    from lightning_envs.session import session

    if not hook.is_installed():
        _warn_if_hook_is_missed(session().launch)
        return []
    if session().latest_needs_no_callback or threading.current_thread() is not threading.main_thread():
        return []
    from lightning_envs.api import guarding
    from lightning_envs.core import settings

    if session().scheduler().name is None and not guarding.can_resume():
        if settings.is_set(settings.SAVE_EVERY):
            session().warn_once(
                f"{settings.SAVE_EVERY} does nothing here: with no launcher or scheduler, set {settings.RUN_ID} too."
            )
        return []
    from lightning_envs.integration import training

    return training.prepare(package, import_module(f"{__name__}.{module}").Preemption)


def _warn_if_hook_is_missed(detect: Callable[[], Any]) -> None:
    try:
        missed = not detect().left_to_lightning
    except LaunchError:
        missed = True
    if missed:
        warnings.warn(
            "A launcher started this process, but the hook of lightning_envs never ran, so this Trainer is stock "
            "Lightning. Unset TORCH_DEVICE_BACKEND_AUTOLOAD=0, or call lightning_envs.install() first.",
            stacklevel=2,
        )
