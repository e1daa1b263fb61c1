"""Small notes that outlive an attempt, in a folder that does not depend on the script's settings."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

from lightning_envs.core import files
from lightning_envs.core.job import Job
from lightning_envs.schedulers.base import Scheduler

FORMAT = 1
FOLDER = ".lightning_envs"
ATTEMPTS = "attempts"


def folder_for(job: Job) -> Path | None:
    """In the submission folder or the home folder; None if neither can be written."""
    for root in _roots(job):
        with contextlib.suppress(OSError):
            (folder := Path(root, FOLDER).absolute()).mkdir(exist_ok=True)
            if not (folder / ".gitignore").exists():
                (folder / ".gitignore").write_text("*\n")
            if os.access(folder, os.W_OK):
                return folder
    return None


def peek(job: Job, topic: str) -> dict[str, Any] | None:
    """Read a note that all jobs of this name share, without making a folder."""
    for root in _roots(job):
        with contextlib.suppress(OSError):
            if note := read(Path(root, FOLDER, f"{_name(job)}.{topic}.json")):
                return note
    return None


def _roots(job: Job) -> tuple[str, str]:
    return (job.submit_folder or "").strip() or ".", os.path.expanduser("~")


def _name(job: Job) -> str:
    return f"job-{job._label}-{files.digest(*job._place, length=8)}"


def read(path: Path, **fields: type) -> dict[str, Any] | None:
    try:
        return files.parse_record(path.read_bytes(), path, FORMAT, fields)
    except FileNotFoundError:
        return None


def text_of(**fields: object) -> str:
    return json.dumps({**fields, "format": FORMAT})


class JobNotes:
    """The notes of one job. Where they cannot be written, there are none."""

    def __init__(self, job: Job, scheduler: Scheduler, first_entry: str, count: dict[str, Any] | None) -> None:
        """`first_entry` names a file that release 0.1 would have left for this launch. `count` is for `peek`."""
        self.job = job
        self.folder = folder_for(job)
        self._name = _name(job)
        # Job ids wrap around and are reset. This is 0 for the first job here with its id.
        self.generation = 0
        if count is not None:
            self.put(ATTEMPTS, **count)
        self.generation = self._find_generation(scheduler, first_entry)

    def get(self, topic: str) -> dict[str, Any]:
        return (self.folder and read(self._path(topic))) or {}

    def put(self, topic: str, **fields: object) -> None:
        if self.folder is not None:
            with contextlib.suppress(OSError):
                files.write_atomically(self._path(topic), text_of(**fields))

    def mark(self, event: object) -> None:
        """Unlike the other notes, a mark can be seen by other jobs."""
        if self.folder is not None:
            with contextlib.suppress(OSError):
                (self.folder / f"mark-{files.digest(event)}").touch()

    def is_marked(self, event: object) -> bool:
        return self.folder is not None and (self.folder / f"mark-{files.digest(event)}").exists()

    def _path(self, topic: str) -> Path:
        generation = f"-{self.generation}" if self.generation else ""
        return Path(self.folder or "", f"{self._name}{generation}.{topic}.json")

    def _find_generation(self, scheduler: Scheduler, first_entry: str) -> int:
        last, start = self.get("latest"), None
        if not last and self.folder is not None:
            with contextlib.suppress(OSError):
                last = {"attempt": 0, "time": (self.folder / first_entry).stat().st_mtime}
        generation = last.get("generation", 0)
        if last and self.job.attempt == 0 == last["attempt"]:
            # Either an earlier launch of this job left the note, or an older job did.
            start = scheduler._start_time(self.job)
            if start is not None and start != last.get("start") and last["time"] < start:
                generation += 1
        elif last and self.job.attempt < last["attempt"]:
            generation += 1
        self.put("latest", attempt=self.job.attempt, time=time.time(), start=start, generation=generation)
        return int(generation)
