"""Folders that belong to one torchrun agent, and so to one node."""

import contextlib
import os
import re
import stat
import tempfile
from pathlib import Path

from lightning_envs.core import processes
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.processes import Process

ERROR_FILE = re.compile(r"(?P<attempt>.*attempt_[0-9]+)[/\\](?P<local_rank>[0-9]{1,9})[/\\]error\.json", re.DOTALL)
# A relative --log-dir is relative to where the worker started, which the script may leave.
_EARLY_FOLDERS = [Path(os.environ.get("PWD", "."))]
with contextlib.suppress(OSError):
    _EARLY_FOLDERS.insert(0, Path.cwd())


def worker_and_agent() -> tuple[Process, Process]:
    """The worker is this process, or the wrapper script that started it."""
    run = os.environ.get("TORCHELASTIC_RUN_ID")
    for child, parent in processes.lineage():
        if parent.environ.get("TORCHELASTIC_RUN_ID") != run:
            return child, parent
    return Process(os.getpid()), Process(os.getppid())


def attempt_folder() -> Path | None:
    """The folder that the agent empties before each start. With `--log-dir /dev/null` there is none."""
    match = ERROR_FILE.fullmatch(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if match is None:
        return None
    folder = Path(match["attempt"])
    if folder.is_absolute():
        return folder
    bases = [worker_and_agent()[1].folder, *_EARLY_FOLDERS]
    return next((base / folder for base in bases if base is not None and (base / folder).is_dir()), None)


def lasting_folder() -> Path:
    """A folder that outlives the agent's restarts of its workers."""
    if (attempt := attempt_folder()) is not None:
        return attempt.parent
    _, agent = worker_and_agent()
    folder = Path(tempfile.gettempdir(), f"lightning-envs-{os.getuid()}-{agent.pid}-{agent.started:.2f}")
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
        raise LaunchError(f"{folder} belongs to someone else.\nSet TMPDIR to a folder of your own.")
    return folder
