"""Outside `ClusterEnvironment` classes that are registered without a `Launcher`. They are asked before any launcher."""

import sys
from importlib.metadata import EntryPoint
from typing import Any

from lightning_envs.core import plugins, settings
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.launchers.detection import Launchers


class RegisteredEnvironments:
    def __init__(self, installed: plugins.Plugins, launchers: Launchers) -> None:
        self._installed = installed
        self._launchers = launchers
        self._describing = False

    def entries(self) -> list[EntryPoint]:
        entries = self._installed.outside[plugins.ENVIRONMENTS]
        return [entry for entry in entries if not self._launchers.is_outside(entry.name.lower())]

    def find(self) -> tuple[str, Any] | None:
        """Return the name and an instance of the first class that detects its launcher."""
        mode = self._launchers.mode()
        for entry in (entries := self.entries()):
            if mode in ("auto", entry.name.lower()) and (cls := self._installed.load(entry, "ClusterEnvironment")):
                try:
                    detected = cls.detect()
                except LaunchError:
                    raise
                except Exception as error:
                    self._installed.discard(entry, error)
                    continue
                if detected:
                    return entry.name.lower(), cls()
        if mode not in settings.MODES and any(entry.name.lower() == mode for entry in entries):
            raise LaunchError(
                f"LIGHTNING_ENVS={mode} was asked for, but that environment did not detect its launcher.\n"
                "Launch with it, or unset LIGHTNING_ENVS."
            )
        return None

    def can_be_asked(self) -> bool:
        """Loading one of the classes imports Lightning, which a light call must not do."""
        return "lightning_fabric" in sys.modules or "lightning.fabric" in sys.modules

    def describe(self) -> Launch | None:
        """This process's place according to the class that detects its launcher, which may raise anything."""
        # A class may itself be built on `current()`.
        if self._describing or not self.can_be_asked():
            return None
        self._describing = True
        try:
            if (found := self.find()) is None:
                return None
            name, environment = found
            rank, size, local_rank = environment.global_rank(), environment.world_size(), environment.local_rank()
            return Launch(launcher=name, rank=rank, world_size=size, local_rank=local_rank, left_to_lightning=True)
        finally:
            self._describing = False
