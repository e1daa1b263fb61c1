"""Values kept for a whole run, so that a restarted job finds them."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from lightning_envs.core import files, values
from lightning_envs.core.errors import LaunchError

_FORMAT = 1


def load_or_make(
    root: str | os.PathLike[str], run_id: str, name: str, node_rank: int | None, make: Callable[[], str]
) -> str:
    """Return the value as JSON text. `node_rank` is given for a value of one node."""
    node = "" if node_rank is None else f"-node{node_rank}"
    # Absolute, since `make` may change the working folder.
    path = run_folder(root, run_id) / f"value-{files.digest(name)}{node}.json"
    try:
        return values.encode(name, files.parse_record(path.read_bytes(), path, _FORMAT, {"value": object})["value"])
    except FileNotFoundError:
        pass
    except OSError as error:
        raise LaunchError(f"Cannot read the kept value {path}: {error}") from error
    if not os.access(path.parent, os.W_OK):
        raise LaunchError(f"Cannot keep {name!r}: {path.parent} is not writable.\nChoose another folder for keep_in.")
    text = make()
    try:
        record = {"format": _FORMAT, "name": name, "value": json.loads(text)}
        files.write_atomically(path, json.dumps(record), durable=True)
    except OSError as error:
        raise LaunchError(f"Cannot keep {name!r} = {text:.200} in {path}: {error}") from error
    return text


def run_folder(root: str | os.PathLike[str], run_id: str) -> Path:
    folder = Path(os.path.expanduser(root), run_id).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise LaunchError(f"Cannot create the run's folder {folder}: {error}\nChoose another root.") from error
    return folder
