"""The files that a fit's ModelCheckpoints write, so that a restart that goes back past one can give it the same name.

Lightning would find the name taken, add `-v1`, and leave the first file for good: a `last.ckpt` that is not the last.
A file of that name may also be another run's, so only those that are noted here are written over.
"""

import contextlib
import functools
import os
import zipfile
from typing import Any, NamedTuple

import fsspec

from lightning_envs.core import files
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.log import log
from lightning_envs.integration import bases
from lightning_envs.integration.choosing import Choice
from lightning_envs.integration.compat import callbacks, checkpoints
from lightning_envs.resilience.checkpoints import CheckpointDirectory, stamps_in
from lightning_envs.session import session

_MOST_FILES = 100
_START_OF_AN_ARCHIVE = b"PK"


class _Write(NamedTuple):
    step: int
    # None until the write has returned.
    stamp: str | None


class ScriptFiles:
    """Only rank 0 reads and notes anything."""

    def __init__(self, trainer: Any, choice: Choice, directory: CheckpointDirectory) -> None:
        self._trainer = trainer
        self._directory = directory
        self._fit = files.digest(choice.description)
        self._goes_on = choice.resumed is not None
        self._of_earlier_starts = self._read() if trainer.is_global_zero else {}
        self._writes = dict(self._of_earlier_starts)

    def noting_writes(self) -> contextlib.AbstractContextManager[None]:
        """Surround the save of a ModelCheckpoint."""
        return checkpoints.around_writes(self._trainer, self._note, lambda _, path: self._note(path, has_ended=True))

    def is_of_lost_steps(self, path: str, first_step: int) -> bool:
        """All ranks call this, for a name that is taken."""
        is_lost = False
        if self._of_earlier_starts:
            with contextlib.suppress(OSError):
                is_lost = self._is_lost(path, first_step)
        return bool(self._trainer.strategy.reduce_boolean_decision(is_lost, all=False))

    def forget(self) -> None:
        """The files of a fit that has ended are results, which a later fit of its name must leave alone."""
        if self._writes:
            self._directory.remove_written()

    def _is_lost(self, path: str, first_step: int) -> bool:
        real = bases.absolute(path)
        if os.path.islink(path):
            return real in self._writes and path not in callbacks.kept_files(self._trainer)
        write = self._of_earlier_starts.get(real)
        if real in self._kept_at_the_start or write is None or write.step < first_step:
            return False
        if self._writes.get(real) is not write:
            return False
        if not self._goes_on and write.step > self._trainer.global_step:
            reason = f"it is from step {write.step}, which training has not reached again"
        elif write.stamp == _stamp(real) or _is_unfinished(real, write):
            return True
        else:
            reason = "another run may have written it since"
        if session().first_time(f"{real} is left"):
            log.warning("%s is left as it is: %s. ModelCheckpoint adds a number to the new file's name.", path, reason)
        return False

    @functools.cached_property
    def _kept_at_the_start(self) -> set[str]:
        """A step may have files from before the save that was loaded, and from after it."""
        return {bases.absolute(path) for path in callbacks.kept_files(self._trainer) if not os.path.islink(path)}

    def _read(self) -> dict[str, _Write]:
        # Without the note, Lightning's own rule holds.
        with contextlib.suppress(OSError, LaunchError, TypeError):
            note = self._directory.written()
            if self._goes_on or note["fit"] == self._fit:
                return {path: _Write(*write) for path, write in note["files"].items()}
        return {}

    def _note(self, path: str, *, has_ended: bool = False) -> None:
        if self._trainer.is_global_zero:
            with contextlib.suppress(OSError):
                self._writes.pop(real := bases.absolute(path), None)
                self._writes[real] = _Write(self._trainer.global_step, _stamp(real) if has_ended else None)
                self._writes = dict(list(self._writes.items())[-_MOST_FILES:])
                self._directory.note_written(self._fit, self._writes)


def _stamp(path: str) -> str:
    return files.digest(stamps_in(path))


def _is_unfinished(path: str, write: _Write) -> bool:
    """A sharded save takes its name at once. A file gets it late, and another run may have been quicker."""
    fs, bare = fsspec.core.url_to_fs(path)
    if fs.isdir(bare):
        return write.stamp is None
    with fs.open(bare, "rb") as file:
        return _START_OF_AN_ARCHIVE.startswith(file.read(2)) and not zipfile.is_zipfile(file)
