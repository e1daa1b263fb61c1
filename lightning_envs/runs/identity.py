"""Choose the run id. Rank 0 does, once; the rendezvous tells the others."""

import contextlib
import os
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_envs.core import files, program, roles, settings
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.job import Job
from lightning_envs.core.log import log
from lightning_envs.launchers.detection import Launchers
from lightning_envs.runs import attempts, launch_index, named, notes
from lightning_envs.runs.notes import JobNotes
from lightning_envs.schedulers.base import Scheduler


class RunIdentity:
    def __init__(self, launchers: Launchers, job: Callable[[], Job | None], scheduler: Callable[[], Scheduler]) -> None:
        self._launchers = launchers
        self._job = job
        self._scheduler = scheduler
        # By process: a forked child is not this run.
        self._made: dict[int, str] = {}
        self._lock = threading.Lock()
        self._notes: dict[Job, JobNotes] = {}
        # By the scheduler's record: the job with its true attempt, and the note of that.
        self._counted: dict[Job, tuple[Job, dict[str, Any] | None]] = {}
        # By the name that the user gave.
        self.claimed: dict[str, str] = {}
        # The id may have been another launch's in an earlier attempt.
        self.is_doubtful = False

    def named(self) -> str | None:
        """The id that the user chose, or one made from it if that is another job's."""
        if (name := settings.run_id()) is None:
            return None
        if name not in self.claimed:
            rank = self._ignored_rank()
            self.claimed[name] = self._claim(name if rank is None else f"{name[:88]}-{rank}")
        return self.claimed[name]

    def counted(self, job: Job) -> Job:
        """For rank 0: the job, with an attempt that counts on where the scheduler's does not."""
        if job not in self._counted:
            self._counted[job] = attempts.count(job, self._scheduler())
        return self._counted[job][0]

    def notes(self, job: Job) -> JobNotes:
        """For rank 0."""
        if job not in self._notes:
            count = next((note for counted, note in self._counted.values() if counted == job), None)
            self._notes[job] = JobNotes(job, self._scheduler(), f"{self._key(job)}.0.attempt-0", count)
        return self._notes[job]

    def choose(self, remembered: str | None) -> str:
        """`remembered` is the id that some node kept from before its launcher's restart."""
        if (known := self.named() or remembered) is not None:
            return known
        with self._lock:
            if os.getpid() not in self._made:
                self._made[os.getpid()] = self._make()
        return self._made[os.getpid()]

    def recall(self) -> str | None:
        with contextlib.suppress(OSError, ValueError):
            if (path := self._memory()) is not None and settings.is_run_id(run_id := path.read_text()):
                return run_id
        return None

    def keep(self, run_id: str) -> None:
        """Leave the id for the workers that the launcher starts after a failure."""
        try:
            if (path := self._memory()) is not None:
                files.write_atomically(path, run_id)
        except OSError as error:
            log.warning("The run id will change if the launcher restarts its workers: %s", error)

    def _memory(self) -> Path | None:
        for launcher in self._launchers.all().values():
            if (folder := launcher._lasting_folder(os.environ)) is not None:
                return folder / f"run-id-{files.digest(program.command_line(), self._ignored_rank())}"
        return None

    def _ignored_rank(self) -> int | None:
        """Independent processes are told apart by the rank that they ignore."""
        if self._launchers.mode() != "independent":
            return None
        with contextlib.suppress(LaunchError):
            ignored = self._launchers.detect({**os.environ, settings.MODE: "auto", settings.PARENT: ""})
            if ignored.world_size > 1 and not ignored.left_to_lightning:
                return ignored.rank
        return None

    def _make(self) -> str:
        job = self._job()
        if job is None or roles.is_worker_of_a_server():
            return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
        job_notes = self.notes(job)
        key = self._key(job, job_notes.generation)
        scheduler, prefixes = self._scheduler(), self._launchers.variable_prefixes()

        def is_volatile(variable: str) -> bool:
            return variable.startswith(prefixes) or scheduler._is_volatile(variable)

        with contextlib.suppress(OSError):
            if job_notes.folder is not None:
                claim = launch_index.claim(
                    job_notes.folder, key, job.attempt, is_volatile, exactly=bool(scheduler._doubt)
                )
                self.is_doubtful = claim.is_doubtful
                return f"{key}-{claim.number + 1}" if claim.number else key
        log.warning(
            "Neither the submission folder nor the home folder can be written, so this run gets a new id if it "
            "is requeued, and will not resume. Set LIGHTNING_ENVS_RUN_ID to keep one."
        )
        return f"{key}-{secrets.token_hex(4)}"

    def _key(self, job: Job, generation: int = 0) -> str:
        place = [*job._place, *([generation] if generation else [])]
        return f"{job._label}-{files.digest(place, program.command_line(), self._ignored_rank(), length=8)}"

    def _claim(self, name: str) -> str:
        if (job := self._job()) is None or (folder := notes.folder_for(job)) is None:
            return name
        try:
            run, reason = named.claim(folder, name, job, self._scheduler())
        except OSError as error:
            log.warning("Cannot check that no other job has the run %s: %s", name, error)
            return name
        if reason is not None:
            log.warning(
                "This job's run is %s, since %s. To go on with that one, let it end and submit a single job.",
                run,
                reason,
            )
        return run
