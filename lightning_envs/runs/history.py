"""What became of each attempt of a run, for `lightning-envs status`. Where it cannot be written, there is none.

Rank 0 keeps one small file for the attempt, and replaces it whole. The judge of a stall adds a file beside that.
"""

import atexit
import contextlib
import json
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lightning_envs.core import files, program, roles
from lightning_envs.core.deadline import Background
from lightning_envs.core.job import Job
from lightning_envs.core.processes import Process
from lightning_envs.schedulers.base import Scheduler

FORMAT = 1
FOLDER = "history"
STALL = ".stall-"
# The file of a live attempt is at most this old.
LONGEST_PAUSE = 30.0
_MOST_FITS = 20
_MOST_CULPRITS = 64
_SECRETS_IN_A_URL = re.compile(r"(?<=://)[^/]*@|\?[^/]*")


class Attempt:
    def __init__(
        self, folder: Path, run_id: str, job: Job | None, scheduler: Scheduler, hosts: str, ranks: int
    ) -> None:
        own = Process(os.getpid())
        submitted, began = (job and scheduler._times_of(job)) or (None, None)
        self.path = folder / FOLDER / f"{run_id}.{secrets.token_hex(4)}.json"
        self._record: dict[str, Any] = {
            **{"run": run_id, "scheduler": scheduler.name, "job": job and job.name, "attempt": job and job.attempt},
            **{"hosts": hosts, "ranks": ranks, "process": [socket.gethostname(), own.pid, own.started]},
            **{"submitted": submitted, "job_started": began, "started": time.time() - own.age},
            "noted": time.time(),
            **{"fits": [], "earlier_fits": 0.0, "checkpoints": [], "end": None},
            # Until the exit, "finished" speaks only of a stage. A child of multiprocessing runs no exit handlers.
            "is_final": roles.is_multiprocessing_child(),
        }
        self._fits = 0
        # How it ends if the script exits with no exception, whatever the status.
        self.end_at_exit = "finished"
        # The fit's entry, and how to read its step.
        self._running: tuple[dict[str, Any], Callable[[], int | None]] | None = None
        self._is_saving = self._is_closed = False
        self._lock = threading.Lock()
        self._due = threading.Event()
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(exist_ok=True)
        Background(self._keep_fresh)
        atexit.register(self._at_exit, own.pid)

    def go_on(self) -> None:
        """Another stage begins, so the attempt has not ended after all."""
        self._record["end"] = None
        self._due.set()

    def begin_training(self, read_step: Callable[[], int | None]) -> None:
        if self._running is not None:
            return
        self._fits, step, now = self._fits + 1, read_step(), time.time()
        fit = {"number": self._fits, "from_step": step, "to_step": step, "saved_step": step}
        self._running = {**fit, "began": now, "ended": now, "saving": 0.0}, read_step
        fits = [*self._record["fits"], self._running[0]]
        if len(fits) > _MOST_FITS:
            self._record["earlier_fits"] += fits[0]["ended"] - fits[0]["began"]
        self._record["fits"] = fits[-_MOST_FITS:]
        self._due.set()

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        is_outermost, self._is_saving, start = not self._is_saving, True, time.monotonic()
        try:
            yield
        finally:
            self._is_saving = not is_outermost
            if is_outermost and self._running is not None:
                self._running[0]["saving"] += time.monotonic() - start

    def note_save(self, step: int, *paths: str) -> None:
        """The later `paths` stand in once the script has deleted the first."""
        self._record["checkpoints"] = [
            _SECRETS_IN_A_URL.sub("", path) if "://" in path else os.path.abspath(path) for path in paths
        ]
        if self._running is not None:
            self._running[0]["saved_step"] = step
        self._due.set()

    def end(self, how: str) -> None:
        """The first word stands, but for "finished": the script may yet fail."""
        if self._record["end"] in (None, "finished"):
            self._record["end"] = how
        self._look()
        self._running = None
        Background(self._write).wait(5)

    def close(self) -> None:
        atexit.unregister(self._at_exit)
        self._is_closed = self._record["is_final"] = True
        self._write()
        self._due.set()

    def _at_exit(self, pid: int) -> None:
        if os.getpid() == pid:
            if self._record["end"] in (None, "finished"):
                self._record["end"] = "error" if program.failed() else self.end_at_exit
            self._record["is_final"] = True
            self._look()
            self._write()

    def _keep_fresh(self) -> None:
        """On a thread of its own, so that a slow file system holds up nothing."""
        start = time.monotonic()
        while not self._is_closed:
            self._due.clear()
            self._look()
            self._write()
            time.sleep(0.1)
            self._due.wait(min(LONGEST_PAUSE, max(0.4, (time.monotonic() - start) / 20)))

    def _look(self) -> None:
        if (running := self._running) is not None:
            fit, read_step = running
            fit |= {"to_step": read_step(), "ended": time.time()}

    def _write(self) -> None:
        if self._lock.acquire(timeout=5):
            try:
                _write(self.path, {**self._record, "seen": time.time()})
            finally:
                self._lock.release()


class StallNote:
    def __init__(self, attempt: str | None, began: float, ranks: list[int], hosts: list[str], reason: str) -> None:
        self._path = attempt and Path(f"{attempt.removesuffix('.json')}{STALL}{secrets.token_hex(4)}.json")
        self._record: dict[str, Any] = {"began": began, "reported": time.time(), "cleared": None, "reason": reason}
        self._record |= {"ranks": ranks[:_MOST_CULPRITS], "hosts": hosts[:_MOST_CULPRITS]}

    def write(self, **fields: object) -> None:
        """The file system may be what is stuck."""
        self._record |= fields
        if path := self._path:
            Background(lambda: _write(path, self._record)).wait(1)


def _write(path: Path, record: dict[str, Any]) -> None:
    with contextlib.suppress(OSError):
        files.write_atomically(path, json.dumps({**record, "format": FORMAT}))
