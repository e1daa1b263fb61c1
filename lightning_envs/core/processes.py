"""What /proc tells of a process. Without /proc there are no others."""

import contextlib
import ctypes
import os
import re
import socket
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# In Linux's `struct tcp_info`.
_BYTES_ACKNOWLEDGED_AT = 120


@dataclass(frozen=True)
class Process:
    pid: int

    def read(self, name: str) -> str:
        try:
            return os.fsdecode(Path(f"/proc/{self.pid}/{name}").read_bytes())
        except OSError:
            return ""

    def _stat(self, field: int) -> int:
        """Read a field, numbered as in proc(5); 0 if the process is gone."""
        fields = self.read("stat").rpartition(")")[2].split()
        return int(fields[field - 3]) if fields else 0

    @property
    def parent(self) -> "Process":
        return Process(self._stat(4))

    @property
    def has_terminal(self) -> bool:
        return self._stat(7) != 0

    @property
    def started(self) -> float:
        """Seconds from the boot to this process's start."""
        return self._stat(22) / os.sysconf("SC_CLK_TCK")

    @property
    def age(self) -> float:
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.started if self.started else 0.0

    @property
    def busy_seconds(self) -> float:
        return (self._stat(14) + self._stat(15)) / os.sysconf("SC_CLK_TCK")

    def traffic(self, *, main_thread: bool = False) -> tuple[int, int]:
        """The bytes that it has read and written."""
        counts = re.findall(r"[rw]char: ([0-9]+)", self.read(f"task/{self.pid}/io" if main_thread else "io"))
        return (int(counts[0]), int(counts[1])) if counts else (0, 0)

    def traffic_below(self) -> int:
        """The bytes that its descendants have read and written."""
        children = [Process(int(pid)) for pid in self.read(f"task/{self.pid}/children").split()]
        return sum(sum(child.traffic()) + child.traffic_below() for child in children)

    def catches(self, number: int) -> bool:
        mask = re.search(r"SigCgt:\s*([0-9a-f]+)", self.read("status"))
        return mask is not None and bool(int(mask[1], 16) >> (number - 1) & 1)

    def descendants(self) -> list["Process"]:
        parents = {each: each.parent for each in _all()}
        found = [self]
        for process in found:
            found += [child for child, parent in parents.items() if parent == process]
        return found[1:]

    @property
    def environ(self) -> dict[str, str]:
        """The variables that the process was started with."""
        return dict(entry.partition("=")[::2] for entry in self.read("environ").split("\0") if entry)

    @property
    def folder(self) -> Path | None:
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self.pid}/cwd").readlink()
        return None


def bytes_sent() -> dict[str, int]:
    """By TCP connection of this process. `traffic` leaves these out."""
    sent, ask = {}, ctypes.CDLL(None).getsockopt
    for path in Path("/proc/self/fd").glob("*"):
        info, size = ctypes.create_string_buffer(128), ctypes.c_int(128)
        if ask(int(path.name), socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size)) == 0:
            with contextlib.suppress(OSError):
                (sent[os.readlink(path)],) = struct.unpack_from("=Q", info, _BYTES_ACKNOWLEDGED_AT)
    return sent


def boot() -> str:
    """Differs after each start of the machine."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def on_this_host() -> list[Process]:
    """Containers that stand for different hosts may see each other's processes."""

    def host(process: Process) -> str | None:
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/{process.pid}/ns/uts")
        return None

    own = host(Process(os.getpid()))
    return [each for each in _all() if host(each) == own]


def _all() -> list[Process]:
    return [Process(int(path.name)) for path in Path("/proc").glob("[0-9]*")]


def lineage() -> Iterator[tuple[Process, Process]]:
    """Yield this process with its parent, then the parent with its own, and so on."""
    child = Process(os.getpid())
    while (parent := child.parent).pid:
        yield child, parent
        child = parent
