"""Choose the run id. Rank 0 does, once; the rendezvous tells the others."""

import contextlib
import os
import secrets
import time
from collections.abc import Callable
from pathlib import Path

from lightning_envs.core import files, program, roles, settings
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.job import Job
from lightning_envs.core.log import log
from lightning_envs.launchers.detection import Launchers
from lightning_envs.runs import launch_index


class RunIdentity:
    def __init__(self, launchers: Launchers, job: Callable[[], Job | None]) -> None:
        self._launchers = launchers
        self._job = job
        # By process: a forked child is not this run.
        self._made: dict[int, str] = {}

    def named(self) -> str | None:
        """The id that the user chose."""
        value = settings.run_id()
        if value is None or (rank := self._ignored_rank()) is None:
            return value
        return f"{value[:88]}-{rank}"

    def choose(self, remembered: str | None) -> str:
        """`remembered` is the id that some node kept from before its launcher's restart."""
        if (known := self.named() or remembered) is not None:
            return known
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
        # Job ids repeat between clusters, and on one cluster after some years.
        place = [job.cluster, job.submit_folder]
        key = f"{job.name}-{files.digest(place, program.command_line(), self._ignored_rank(), length=8)}"
        number = launch_index.claim(key, job, self._launchers.variable_prefixes())
        if number is None:
            log.warning(
                "Neither the submission folder nor the home folder can be written, so this run gets a new id if it "
                "is requeued, and will not resume. Set LIGHTNING_ENVS_RUN_ID to keep one."
            )
            return f"{key}-{secrets.token_hex(4)}"
        return f"{key}-{number + 1}" if number else key
