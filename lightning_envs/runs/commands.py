"""Where the runs of one command line have saved, so that a job that is submitted again can find them."""

import contextlib
from pathlib import Path
from typing import Any

from lightning_envs.core import files, program
from lightning_envs.core.errors import LaunchError
from lightning_envs.runs import notes
from lightning_envs.runs.notes import JobNotes

_MOST_RUNS = 50


def earlier(job_notes: JobNotes) -> list[dict[str, Any]]:
    """Each has a `run`, its `folder` and its array `task`. The newest comes first."""
    # It is only an aid, and other jobs write it too.
    with contextlib.suppress(OSError, LaunchError):
        if job_notes.folder is not None and (note := notes.read(_path(job_notes.folder), runs=list)):
            return list(note["runs"])
    return []


def note(job_notes: JobNotes, run_id: str, folder: str) -> None:
    own, runs = {"run": run_id, "folder": folder, "task": job_notes.job.task}, earlier(job_notes)
    if job_notes.folder is not None and own not in runs:
        with contextlib.suppress(OSError):
            files.write_atomically(_path(job_notes.folder), notes.text_of(runs=[own, *runs][:_MOST_RUNS]))


def _path(folder: Path) -> Path:
    return folder / f"command-{files.digest(program.command_line())}.json"
