"""Tell apart the launches of one job that have the same command line, before and after a requeue.

Step ids cannot, since they start again. So each launch claims a numbered entry in a small folder.
"""

import atexit
import contextlib
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from lightning_envs.core import files, program
from lightning_envs.runs import notes

Settings = dict[str, str]

# Set anew for each launch, like the launchers' own, so they say nothing about which launch this is.
_VOLATILE_PREFIXES = ("MASTER_", "LOCAL_", "LIGHTNING_ENVS_", "GLOO_", "SSH_", "XDG_", "ZE_", "GPU_DEVICE_")
_VOLATILE_NAMES = ("_", "OLDPWD", "SHLVL", "HOSTNAME", "TMPDIR", "RANK", "NODE_RANK", "WORLD_SIZE")


@dataclass(frozen=True)
class Claim:
    number: int
    # The entry's variables are not all this launch's, or it would fit another entry as well.
    is_doubtful: bool


def claim(folder: Path, key: str, attempt: int, is_volatile: Callable[[str], bool], *, exactly: bool = False) -> Claim:
    """Find this launch's number among those with the same `key`. `exactly` asks for the same script and variables."""
    own, entries = _settings(is_volatile), _read_entries(folder, key)
    if exactly:
        own["script"] = program.script_digest()
        fitting = [number for number, entry in enumerate(entries) if entry == own]
    else:
        fitting = _fitting(folder, key, attempt, own, entries)
    for number in itertools.chain(fitting, itertools.count(len(entries))):
        try:
            with (folder / f"{key}.{number}.attempt-{attempt}").open("x") as marker:
                marker.write(notes.text_of(settings=own))
        except FileExistsError:
            continue
        break
    if number >= len(entries):
        files.write_atomically(folder / f"{key}.{number}.json", notes.text_of(settings=own))
    atexit.register(_note_end, folder / f"{key}.{number}.ended", program.outermost_frame(), os.getpid())
    return Claim(number, is_doubtful=bool(set(fitting) - {number}) or entries[number : number + 1] not in ([], [own]))


def _note_end(path: Path, frame: FrameType, pid: int) -> None:
    if os.getpid() == pid and program.has_returned(frame):
        with contextlib.suppress(OSError):
            path.touch()


def _settings(is_volatile: Callable[[str], bool]) -> Settings:
    """Digests only: variables hold secrets."""
    return {
        files.digest(name, length=8): files.digest(name, value, length=4)
        for name, value in os.environ.items()
        if not is_volatile(name)
        if not (name.startswith(_VOLATILE_PREFIXES) or name.endswith("_VISIBLE_DEVICES") or name in _VOLATILE_NAMES)
    }


def _read_entries(folder: Path, key: str) -> list[Settings]:
    entries: list[Settings] = []
    while (entry := notes.read(folder / f"{key}.{len(entries)}.json", settings=dict)) is not None:
        entries.append(entry["settings"])
    return entries


def _fitting(folder: Path, key: str, attempt: int, own: Settings, entries: list[Settings]) -> list[int]:
    """The entries that this launch may be. A variable can also differ just because it is set anew at each start."""
    telling = _telling(folder, key, attempt, own, entries)
    differing = [_differing([own, entry]) for entry in entries]
    return [
        number
        for number, names in enumerate(differing)
        if not (names & telling or any(other < names for other in differing))
        # A script may skip the launches that ran to their end, so the next must not be taken for one of those.
        and not (names and (folder / f"{key}.{number}.ended").exists())
    ]


def _telling(folder: Path, key: str, attempt: int, own: Settings, entries: list[Settings]) -> set[str]:
    """The variables that have set launches apart within one attempt, as in `SEED=2 srun ...`."""
    telling: set[str] = set()
    for earlier in range(attempt + 1):
        launches = [own] * (earlier == attempt)
        for number, entry in enumerate(entries):
            with contextlib.suppress(FileNotFoundError):
                # Release 0.1 left it empty, and so does a launch that is just writing it.
                path = folder / f"{key}.{number}.attempt-{earlier}"
                marker = notes.read(path, settings=dict) if path.stat().st_size else None
                launches.append(marker["settings"] if marker else entry)
        telling |= _differing(launches)
    return telling


def _differing(launches: list[Settings]) -> set[str]:
    return {name for name in set().union(*launches) if len({each.get(name) for each in launches}) > 1}
