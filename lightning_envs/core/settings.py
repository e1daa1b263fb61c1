"""Every LIGHTNING_ENVS variable is read here. Only the import hook, which may import nothing, checks `off` itself."""

import math
import os
import re
from collections.abc import Collection

from lightning_envs.core import variables
from lightning_envs.core.variables import Environ

MODE = "LIGHTNING_ENVS"
TIMEOUT = "LIGHTNING_ENVS_TIMEOUT"
RUN_ID = "LIGHTNING_ENVS_RUN_ID"
# These two are ours to set, for child processes.
PARENT = "LIGHTNING_ENVS_PARENT"
SHARED = "LIGHTNING_ENVS_SHARED"

MODES = ("auto", "off", "independent")
_SAFE_IN_A_PATH = re.compile(r"\w[\w.+=@-]{0,99}", re.ASCII)


def mode(environ: Environ, names: Collection[str]) -> str:
    """Return one of the modes, or one of the launchers' `names`."""
    value = (variables.text(environ, MODE) or "auto").lower()
    if value not in MODES and value not in names:
        raise variables.invalid(environ, MODE, f"one of {', '.join([*MODES, *sorted(names)])}")
    return value


def is_off() -> bool:
    return os.environ.get(MODE, "").strip().lower() == "off"


def timeout(default: float) -> float:
    try:
        seconds = float(variables.text(os.environ, TIMEOUT) or default)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise variables.invalid(os.environ, TIMEOUT, "a positive number of seconds, such as 600")
    return seconds


def run_id() -> str | None:
    value = variables.text(os.environ, RUN_ID)
    if value is not None and not is_run_id(value):
        allowed = "at most 100 letters, digits and _.+=@- characters, starting with a letter or digit"
        raise variables.invalid(os.environ, RUN_ID, allowed)
    return value


def is_run_id(value: object) -> bool:
    return isinstance(value, str) and bool(_SAFE_IN_A_PATH.fullmatch(value))


def parent_note(environ: Environ) -> str | None:
    return variables.text(environ, PARENT)


def shared_folder() -> str | None:
    return variables.text(os.environ, SHARED)
