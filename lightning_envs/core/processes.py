"""The processes that started this one. Without /proc there are none."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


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
    def environ(self) -> dict[str, str]:
        """The variables that the process was started with."""
        return dict(entry.partition("=")[::2] for entry in self.read("environ").split("\0") if entry)

    @property
    def folder(self) -> Path | None:
        with contextlib.suppress(OSError):
            return Path(f"/proc/{self.pid}/cwd").readlink()
        return None


def lineage() -> Iterator[tuple[Process, Process]]:
    """Yield this process with its parent, then the parent with its own, and so on."""
    child = Process(os.getpid())
    while (parent := child.parent).pid:
        yield child, parent
        child = parent
