"""Durations as people type them."""

import re

from lightning_envs.core import variables
from lightning_envs.core.variables import Environ

_FORMS = "a positive duration, such as 90 (seconds), 90s, 20m, 20min, 1.5h or 01:30:00"
_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]{1,9})?|\.[0-9]{1,9}"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
# With two fields, some mean minutes and seconds, and others hours and minutes.
_CLOCK = re.compile(r"(?:([0-9]{1,4})-)?([0-9]{1,5}):([0-5][0-9]):([0-5][0-9])")


def read(environ: Environ, name: str, or_else: str = "") -> float | None:
    """Return seconds, or None if the variable is unset."""
    if (text := variables.text(environ, name)) is None:
        return None
    if not (seconds := _seconds(text.lower())):
        raise variables.invalid(environ, name, _FORMS + or_else)
    return seconds


def in_words(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _seconds(text: str) -> float | None:
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if clock := _CLOCK.fullmatch(text):
        return sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    parts = _PART.findall(text)
    units = [_UNITS.get(unit, 0) for _, unit in parts]
    if _PART.sub("", text) or not all(units) or units != sorted(set(units), reverse=True):
        return None
    return sum(float(number) * _UNITS[unit] for number, unit in parts)
