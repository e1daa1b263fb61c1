"""Parse environment variables as people really set them. A blank value means unset."""

import ipaddress
import os
import re
from collections.abc import Mapping
from typing import Any

from lightning_envs.core.errors import LaunchError

Environ = Mapping[str, str]

LARGEST_COUNT = 2**31 - 1
_INTEGER = re.compile(r"[+-]?[0-9]{1,20}")
_HOST_NAME = re.compile(r"(?=.{1,254}$)\w[\w-]{0,62}(\.[\w-]{1,63})*\.?", re.ASCII)


def text(environ: Environ, name: str) -> str | None:
    if type(environ) is os._Environ:
        # Its `get` raises two exceptions for an unset name, which most are; and some are looked up in every step.
        real: Any = environ
        raw = real._data.get(real.encodekey(name))
        return None if raw is None else real.decodevalue(raw).strip() or None
    return environ.get(name, "").strip() or None


def snapshot() -> object:
    """To tell later whether any variable has changed. Decoding them all would take far longer."""
    return dict(getattr(os.environ, "_data", os.environ))


def invalid(environ: Environ, name: str, allowed: str) -> LaunchError:
    return LaunchError(f"{name}={environ[name][:200]!r} is not valid. It must be {allowed}.")


def integer(environ: Environ, name: str, lowest: int = 0, highest: int = LARGEST_COUNT) -> int | None:
    value = text(environ, name)
    if value is None:
        return None
    if not _INTEGER.fullmatch(value) or not lowest <= (number := int(value)) <= highest:
        bounds = f"of at least {lowest}" if highest == LARGEST_COUNT else f"from {lowest} to {highest}"
        raise invalid(environ, name, f"a whole number {bounds}")
    return number


def require(environ: Environ, names: tuple[str, ...], seen: str, fix: str) -> None:
    """Raise an error that lists all of `names` that are unset."""
    if missing := [name for name in names if text(environ, name) is None]:
        raise LaunchError(f"{seen}, but {', '.join(missing)} {'is' if len(missing) == 1 else 'are'} not set.\n{fix}")


def required_integer(environ: Environ, name: str, lowest: int = 0, highest: int = LARGEST_COUNT) -> int:
    value = integer(environ, name, lowest, highest)
    if value is None:
        raise LaunchError(f"{name} is not set, though the launcher's other variables are.\nDo not unset it.")
    return value


def index_and_count(environ: Environ, index_name: str, count_name: str, most: int = LARGEST_COUNT) -> tuple[int, int]:
    """Read a rank and the size that it counts within."""
    count = required_integer(environ, count_name, 1, most)
    index = required_integer(environ, index_name)
    if index >= count:
        raise invalid(environ, index_name, f"a whole number from 0 to {count - 1}, since {count_name}={count}")
    return index, count


def is_host(value: str) -> bool:
    if _HOST_NAME.fullmatch(value):
        return True
    try:
        ipaddress.IPv6Address(value)
    except ValueError:
        return False
    return bool(re.fullmatch(r"[\w:.%-]+", value, re.ASCII))


def main_address(environ: Environ, name: str = "MASTER_ADDR") -> str | None:
    value = text(environ, name)
    if value is None:
        return None
    if value.startswith("[") and value.endswith("]") and ":" in value:
        value = value[1:-1]
    if not is_host(value):
        raise invalid(environ, name, "one host name or IP address, without a port")
    return value


def main_port(environ: Environ, name: str = "MASTER_PORT") -> int | None:
    return integer(environ, name, 1, 65535)
