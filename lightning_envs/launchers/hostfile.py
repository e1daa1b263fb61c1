"""Files that list a job's hosts, as schedulers and people write them."""

import re
import socket

from lightning_envs.core import variables
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.variables import Environ

_LARGEST_FILE = 2**25
_MOST_SLOTS = 2**20
_MOST_CANDIDATES = 32
# `a`, `a:4`, `a 4`, `a slots=4 max_slots=8`, Hydra's `a ifhn=b`, and Grid Engine's `a 4 all.q@a UNDEFINED`.
_BEFORE_COUNT = r"\s*:\s*|\s+|(?:\s+max[-_]slots=\d+)?\s+slots\s*=\s*"
_LINE = re.compile(rf"(\S+?)(?:(?:{_BEFORE_COUNT})([1-9][0-9]{{0,6}})(?:\s.*)?|\s+ifhn=\S+)?", re.IGNORECASE)


def read_bytes(path: str, name: str) -> bytes:
    """`name` says where the path is from, for errors."""
    try:
        with open(path, "rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise malformed(path, name, f"cannot be read on {socket.gethostname()}: {error.strerror}") from None
    if len(content) > _LARGEST_FILE:
        raise malformed(path, name, f"is larger than {_LARGEST_FILE // 2**20} MiB")
    return content


def malformed(path: str, name: str, fault: str) -> LaunchError:
    return LaunchError(
        f"The file {path} ({name}) {fault}.\nLeave it as the scheduler wrote it, and in a container, mount it."
    )


def slots(environ: Environ, name: str) -> list[str]:
    """Read the file that the variable names: one host for each slot, in order, each spelt as where it first stands."""
    path = environ[name].strip()
    hosts: list[str] = []
    spellings: dict[str, str] = {}
    for number, line in enumerate(read_bytes(path, name).decode("utf-8-sig", errors="replace").splitlines(), 1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        match = _LINE.fullmatch(entry)
        if match is None or not variables.is_host(match[1]):
            raise malformed(path, name, f"has {entry[:80]!r} in line {number}, not a host as in `gpu08 slots=4`")
        hosts += [spellings.setdefault(short(match[1]), match[1])] * int(match[2] or 1)
        if len(hosts) > _MOST_SLOTS:
            raise malformed(path, name, f"has more than {_MOST_SLOTS:,} slots")
    if not hosts:
        raise malformed(path, name, "names no host")
    return hosts


def short(host: str) -> str:
    """What a host's short and full names have in common."""
    return host if re.fullmatch(r"[0-9.]+", host) else host.partition(".")[0].lower()


def is_here(host: str) -> bool:
    return short(host) == short(socket.gethostname())


def candidates(hosts: list[str], nodes_before: int) -> tuple[str, ...]:
    """Where rank 0 may be, if a launch need not start at the first host. About `nodes_before` precede this one."""
    distinct = list(dict.fromkeys(hosts))
    own = next((index for index, host in enumerate(distinct) if is_here(host)), 0)
    near = distinct[max(0, own - nodes_before) :]
    return tuple(dict.fromkeys([*near[:_MOST_CANDIDATES], *distinct[:_MOST_CANDIDATES]]))
