"""Every LIGHTNING_ENVS variable is read here. Only the import hook, which may import nothing, checks `off` itself."""

import contextlib
import math
import os
import re
from collections.abc import Collection

from lightning_envs.core import durations, variables
from lightning_envs.core.variables import Environ

MODE = "LIGHTNING_ENVS"
TIMEOUT = "LIGHTNING_ENVS_TIMEOUT"
RUN_ID = "LIGHTNING_ENVS_RUN_ID"
SAVE_EVERY = "LIGHTNING_ENVS_SAVE_EVERY"
STOP_BEFORE = "LIGHTNING_ENVS_STOP_BEFORE"
REQUEUE = "LIGHTNING_ENVS_REQUEUE"
STALL = "LIGHTNING_ENVS_STALL"
ON_STALL = "LIGHTNING_ENVS_ON_STALL"
# These two are ours to set, for child processes.
PARENT = "LIGHTNING_ENVS_PARENT"
SHARED = "LIGHTNING_ENVS_SHARED"

MODES = ("auto", "off", "independent")
_STALL_SECONDS = 600.0
_ACTIONS = ("report", "exit", "restart")
_SWITCH = {**dict.fromkeys(("on", "1", "yes", "true"), True), **dict.fromkeys(("off", "0", "no", "false"), False)}
_SAFE_IN_A_PATH = re.compile(r"\w[\w.+=@-]{0,99}", re.ASCII)


def mode(environ: Environ, names: Collection[str]) -> str:
    """Return one of the modes, or one of the launchers' `names`."""
    value = (variables.text(environ, MODE) or "auto").lower()
    if value not in MODES and value not in names:
        raise variables.invalid(environ, MODE, f"one of {', '.join([*MODES, *sorted(names)])}")
    return value


def is_off() -> bool:
    return (variables.text(os.environ, MODE) or "").lower() == "off"


def timeout(default: float) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (seconds := float(os.environ.get(TIMEOUT, ""))) < math.inf:
            return seconds
    return durations.read(os.environ, TIMEOUT) or default


def save_every() -> float | None:
    return durations.read(os.environ, SAVE_EVERY)


def stop_before() -> float | None:
    return durations.read(os.environ, STOP_BEFORE)


def requeues() -> bool:
    if (value := (variables.text(os.environ, REQUEUE) or "on").lower()) not in _SWITCH:
        raise variables.invalid(os.environ, REQUEUE, "on or off")
    return _SWITCH[value]


def stall() -> float | None:
    """None if the watchdog is off."""
    if _SWITCH.get((variables.text(os.environ, STALL) or "").lower()) is False:
        return None
    return durations.read(os.environ, STALL, or_else="; or off") or _STALL_SECONDS


def on_stall() -> str:
    if (value := (variables.text(os.environ, ON_STALL) or _ACTIONS[0]).lower()) not in _ACTIONS:
        raise variables.invalid(os.environ, ON_STALL, f"one of {', '.join(_ACTIONS)}")
    return value


def check() -> None:
    """Raise what a fit would."""
    for read in (run_id, save_every, stop_before, requeues, stall, on_stall):
        read()


def is_set(name: str) -> bool:
    return variables.text(os.environ, name) is not None


def run_id(environ: Environ = os.environ) -> str | None:
    value = variables.text(environ, RUN_ID)
    if value is not None and not is_run_id(value):
        allowed = "at most 100 letters, digits and _.+=@- characters, starting with a letter or digit"
        raise variables.invalid(environ, RUN_ID, allowed)
    return value


def is_run_id(value: object) -> bool:
    return isinstance(value, str) and bool(_SAFE_IN_A_PATH.fullmatch(value))


def parent_note(environ: Environ) -> str | None:
    return variables.text(environ, PARENT)


def shared_folder() -> str | None:
    return variables.text(os.environ, SHARED)
