"""Hand shared values down to the processes that run this script again: Lightning's children and spawned workers.

A value may be too long for a variable, so the variable names a private folder that holds them.
"""

import atexit
import contextlib
import functools
import json
import os
import shutil
import tempfile
from pathlib import Path

from lightning_envs.core import files, membership, processes, variables
from lightning_envs.core.launch import Launch
from lightning_envs.core.log import log
from lightning_envs.launchers import detection, lightning

VARIABLE = "LIGHTNING_ENVS_SHARED"
RUN_ID = "run id"
_known: dict[str, str] = {}


def recall(key: str, launch: Launch) -> str | None:
    if key not in _known and (folder := variables.text(os.environ, VARIABLE)) and _is_heir(launch):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            _known[key] = json.loads(_path(folder, key).read_bytes())
    return _known.get(key)


def remember(key: str, text: str) -> None:
    _known[key] = text
    # A worker's exit runs no clean-up, and it starts no ranks.
    if processes.is_multiprocessing_child():
        return
    try:
        os.environ[VARIABLE] = folder = _own_folder()
        files.write_atomically(_path(folder, key), json.dumps(text))
    except OSError as error:
        log.warning("Child processes will not get the shared values: %s. Set TMPDIR to a writable folder.", error)


def _is_heir(launch: Launch) -> bool:
    """Another program that the script starts, such as a sweep's trial, is a run of its own."""
    return (
        launch.has_siblings or processes.is_multiprocessing_child() or (launch.world_size > 1 and detection.is_helper())
    )


def _path(folder: str, key: str) -> Path:
    # Under an inner launcher the marks differ, so its ranks find nothing.
    return Path(folder, files.digest(key, lightning.task_marks(os.environ)))


@functools.cache
def _own_folder() -> str:
    folder = tempfile.mkdtemp(prefix="lightning-envs-")
    atexit.register(_remove, folder, os.getpid())
    # A child passes on what it was given, even if it has not asked for it yet.
    if (inherited := variables.text(os.environ, VARIABLE)) and _is_heir(detection.current()):
        shutil.copytree(inherited, folder, dirs_exist_ok=True)
    return folder


def _remove(folder: str, pid: int) -> None:
    if os.getpid() == pid:
        shutil.rmtree(folder, ignore_errors=True)


def known_run_id(launch: Launch) -> str | None:
    joined = membership.recall()
    return recall(RUN_ID, launch) or (joined.run_id if joined is not None else None)
