"""What kind of process this is, and which processes started it. Without /proc there are no ancestors."""

import contextlib
import os
import sys
import traceback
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


def is_multiprocessing_child() -> bool:
    module = sys.modules.get("multiprocessing.process")
    if module is None:
        return False
    # A spawned child has no parent yet while it imports the main script.
    return module.parent_process() is not None or getattr(module.current_process(), "_inheriting", False)


def is_worker_of_a_server() -> bool:
    """Tell a Ray or Dask worker or a notebook kernel, which only inherits the variables of its server's step.

    Their own variables would not do: a launcher started from a notebook inherits them too.
    """
    ray = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    dask = getattr(sys.modules.get("distributed.worker"), "Worker", None)
    kernel = getattr(sys.modules.get("ipykernel.kernelapp"), "IPKernelApp", None)
    ray_worker_mode = 1
    return bool(
        getattr(ray, "mode", None) == ray_worker_mode
        or getattr(dask, "_instances", None)
        or (kernel is not None and kernel.initialized())
    )


def is_in_a_trial() -> bool:
    """Tell whether Optuna is calling. Each task of such a search runs trials of its own."""
    return "optuna" in sys.modules and any(
        frame.f_globals.get("__name__", "").startswith("optuna.study.") for frame, _ in traceback.walk_stack(None)
    )


def failed() -> bool:
    """Tell, at exit, whether an uncaught exception is ending the program."""
    return getattr(sys, "last_value", None) is not None


def command_line() -> list[str]:
    """The script's name and arguments as they were typed, less what a launcher adds for each rank."""
    words = sys.orig_argv[1:]
    while words and words[0].startswith("-") and words[0] not in ("-c", "-m", "-"):
        words = words[2 if words[0] in ("-W", "-X") else 1 :]
    return [word for word in words if not word.startswith(("--local_rank=", "--local-rank="))]
