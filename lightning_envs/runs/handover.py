"""Hand shared values down to the processes that run this script again: Lightning's children and spawned workers.

A value may be too long for a variable, so the variable names a private folder that holds them.
"""

import atexit
import contextlib
import json
import os
import shutil
import tempfile
import threading
from pathlib import Path

from lightning_envs.core import files, roles, settings
from lightning_envs.core.launch import Launch
from lightning_envs.core.log import log
from lightning_envs.launchers.detection import Launchers


class SharedValues:
    def __init__(self, launchers: Launchers) -> None:
        self._launchers = launchers
        self._known: dict[str, str] = {}
        self._folder: str | None = None
        self._lock = threading.Lock()

    def recall(self, key: str, launch: Launch) -> str | None:
        if key not in self._known and (folder := self._inherited_folder(launch)):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                self._known[key] = json.loads(self._path(folder, key).read_bytes())
        return self._known.get(key)

    def remember(self, key: str, text: str, launch: Launch) -> None:
        self._known[key] = text
        # A worker's exit runs no clean-up, and it starts no ranks.
        if roles.is_multiprocessing_child():
            return
        try:
            with self._lock:
                os.environ[settings.SHARED] = self._folder = self._folder or self._make_folder(launch)
            files.write_atomically(self._path(self._folder, key), json.dumps(text))
        except OSError as error:
            log.warning("Child processes will not get the shared values: %s. Set TMPDIR to a writable folder.", error)

    def _inherited_folder(self, launch: Launch) -> str | None:
        """Another program that the script starts, such as a sweep's trial, is a run of its own and inherits nothing."""
        if (folder := settings.shared_folder()) is None or launch.has_siblings or roles.is_multiprocessing_child():
            return folder
        return folder if launch.world_size > 1 and self._launchers.is_helper(launch) else None

    def _path(self, folder: str, key: str) -> Path:
        # Under an inner launcher the marks differ, so its ranks find nothing.
        return Path(folder, files.digest(key, self._launchers.task_marks(os.environ)))

    def _make_folder(self, launch: Launch) -> str:
        folder = tempfile.mkdtemp(prefix="lightning-envs-")
        atexit.register(_remove, folder, os.getpid())
        # A child passes on what it was given, even if it has not asked for it yet.
        if inherited := self._inherited_folder(launch):
            shutil.copytree(inherited, folder, dirs_exist_ok=True)
        return folder


def _remove(folder: str, pid: int) -> None:
    if os.getpid() == pid:
        shutil.rmtree(folder, ignore_errors=True)
