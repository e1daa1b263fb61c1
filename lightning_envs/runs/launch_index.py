"""Tell apart the launches of one job that have the same command line, before and after a requeue.

Step ids cannot, since they start again. So each launch claims a numbered entry in a small folder.
"""

import itertools
import json
import os
from pathlib import Path

from lightning_envs.core import files
from lightning_envs.core.job import Job

_FORMAT = 1
_FOLDER = ".lightning_envs"
# Set anew for each launch, like the launchers' own, so they say nothing about which launch this is.
_VOLATILE_PREFIXES = ("MASTER_", "LOCAL_", "LIGHTNING_ENVS_", "GLOO_", "SSH_", "XDG_", "ZE_", "GPU_DEVICE_")
_VOLATILE_NAMES = ("_", "OLDPWD", "SHLVL", "HOSTNAME", "TMPDIR", "RANK", "NODE_RANK", "WORLD_SIZE")


def claim(key: str, job: Job, launcher_prefixes: tuple[str, ...]) -> int | None:
    """Return this launch's number among those with the same `key`, or None if no folder can be written."""
    own = _settings((*_VOLATILE_PREFIXES, *launcher_prefixes))
    for root in ((job.submit_folder or "").strip() or ".", os.path.expanduser("~")):
        folder = Path(root, _FOLDER)
        try:
            folder.mkdir(exist_ok=True)
            if not (folder / ".gitignore").exists():
                (folder / ".gitignore").write_text("*\n")
            return _claim_in(folder, key, job.attempt, own)
        except OSError:
            continue
    return None


def _claim_in(folder: Path, key: str, attempt: int, own: dict[str, str]) -> int:
    entries = _read_entries(folder, key)
    for number in itertools.chain(_matching(own, entries), itertools.count(len(entries))):
        try:
            (folder / f"{key}.{number}.attempt-{attempt}").touch(exist_ok=False)
        except FileExistsError:
            continue
        if number >= len(entries):
            files.write_atomically(folder / f"{key}.{number}.json", json.dumps({"format": _FORMAT, "settings": own}))
        break
    return number


def _settings(volatile: tuple[str, ...]) -> dict[str, str]:
    """Digests only: variables hold secrets."""
    return {
        files.digest(name, length=8): files.digest(name, value, length=4)
        for name, value in os.environ.items()
        if not (name.startswith(volatile) or name.endswith("_VISIBLE_DEVICES") or name in _VOLATILE_NAMES)
    }


def _read_entries(folder: Path, key: str) -> list[dict[str, str]]:
    entries: list[dict[str, str]] = []
    while (path := folder / f"{key}.{len(entries)}.json").exists():
        entries.append(files.parse_record(path.read_bytes(), path, _FORMAT, {"settings": dict})["settings"])
    return entries


def _matching(own: dict[str, str], entries: list[dict[str, str]]) -> list[int]:
    """The entries that agree with this launch on every variable that set them apart, as in `SEED=2 srun ...`."""
    telling = [name for name in set().union(*entries) if len({entry.get(name) for entry in entries}) > 1]
    return [number for number, entry in enumerate(entries) if all(entry.get(name) == own.get(name) for name in telling)]
