"""The files that a fit's ModelCheckpoints write, so that a restart that goes back past one can give it the same name.

Lightning would find the name taken, add `-v1`, and leave the first file for good: a `last.ckpt` that is not the last.
A file of that name may also be another run's, so only those that are noted here are written over. Whatever fails here,
as on a path that only the script's own plugin understands, leaves Lightning's rule in force.
"""

import contextlib
import functools
import os
import secrets
import threading
import zipfile
from typing import Any, NamedTuple

import fsspec

from lightning_envs.core import files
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
    has_only_weights: bool
    # Until the write has ended, that of the file which it replaces.
    stamp: str | None
    has_ended: bool


class ScriptFiles:
    """Only rank 0 reads and notes anything."""

    def __init__(self, trainer: Any, choice: Choice, directory: CheckpointDirectory) -> None:
        self.trainer = trainer
        self._directory = directory
        self._goes_on = choice.resumed is not None
        # Until one of them has saved, trials may share the directory.
        self._fits = [files.digest(each) for each in (choice.description, (choice.resumed or {}).get("fit")) if each]
        self._hyperparameters = _digest_of_hyperparameters(trainer) if trainer.is_global_zero else ""
        self._of_earlier_starts = self._read() if trainer.is_global_zero else {}
        self._writes = dict(self._of_earlier_starts)
        self._is_noting = trainer.is_global_zero
        self._noting = threading.Lock()

    def noting_writes(self, *, has_only_weights: bool) -> contextlib.AbstractContextManager[None]:
        """Surround the save of a ModelCheckpoint."""
        note = functools.partial(self._note, self.trainer.global_step, has_only_weights)
        return checkpoints.around_writes(
            self.trainer,
            lambda path: note(path, has_ended=False),
            lambda _, path: checkpoints.once_written(self.trainer, lambda: note(path, has_ended=True)),
        )

    def is_of_lost_steps(self, path: str, first_step: int) -> bool:
        """All ranks call this, for a name that is taken."""
        is_lost = False
        if self._of_earlier_starts:
            with contextlib.suppress(Exception):
                is_lost = self._is_lost(path, first_step)
        return bool(self.trainer.strategy.reduce_boolean_decision(is_lost, all=False))

    def forget(self) -> None:
        """The files of a fit that has ended are results, which a later fit of its name must leave alone."""
        with self._noting:
            self._is_noting = False
            if self._writes:
                self._directory.remove_written()

    def _is_lost(self, path: str, first_step: int) -> bool:
        """A link is judged by the file that it points to."""
        real, kept = bases.absolute(path), self._kept_at_the_start
        write = self._of_earlier_starts.get(real)
        if write is None or write.step < first_step or real in kept or path in callbacks.kept_files(self.trainer):
            return False
        if self._writes.get(real) is not write:
            return os.path.islink(path)
        if not self._goes_on and write.step > self.trainer.global_step:
            reason = f"until training is at its step, {write.step}, again"
        elif write.stamp == _stamp(real) or self._is_unfinished(real, write):
            return True
        else:
            reason = "since another run may have written it"
        if session().first_time(f"{path} is left"):
            log.warning("%s is left as it is, %s. ModelCheckpoint adds a number to the new file's name.", path, reason)
        return False

    def _is_unfinished(self, path: str, write: _Write) -> bool:
        """A sharded save takes its name at once. A file gets it late, and another run may have been quicker."""
        fs, bare = fsspec.core.url_to_fs(path)
        if fs.isdir(bare):
            return not write.has_ended and checkpoints.is_sharded(self.trainer)
        with fs.open(bare, "rb") as file:
            start = file.read(len(_START_OF_AN_ARCHIVE))
            return not zipfile.is_zipfile(file) if start == _START_OF_AN_ARCHIVE else not (start or write.has_ended)

    @functools.cached_property
    def _kept_at_the_start(self) -> set[str]:
        """A step may have files from before the save that was loaded, and from after it."""
        return {bases.absolute(path) for path in callbacks.kept_files(self.trainer) if not os.path.islink(path)}

    def _read(self) -> dict[str, _Write]:
        with contextlib.suppress(Exception):
            note = self._directory.written()
            is_same_trial = self._goes_on or note["hyperparameters"] == self._hyperparameters
            if is_same_trial and any(each in note["fits"] for each in self._fits):
                writes = {path: _Write(*write) for path, write in note["files"].items()}
                # No save follows weights alone, so they may be the result of a trial that ended with an exception.
                return {path: each for path, each in writes.items() if self._goes_on or not each.has_only_weights}
        return {}

    def _note(self, step: int, has_only_weights: bool, path: str, *, has_ended: bool) -> None:
        with self._noting, contextlib.suppress(Exception):
            if self._is_noting:
                before = self._writes.pop(real := bases.absolute(path), None)
                stamp = _stamp(real) if has_ended else before.stamp if before else None
                self._writes[real] = _Write(step, has_only_weights, stamp, has_ended)
                self._writes = dict(list(self._writes.items())[-_MOST_FILES:])
                self._directory.note_written(fits=self._fits, hyperparameters=self._hyperparameters, files=self._writes)


def _digest_of_hyperparameters(trainer: Any) -> str:
    """A fit's description has only the numbers. Here a false difference costs no more than a `-v1`."""
    owners = trainer.lightning_module, trainer.datamodule
    with contextlib.suppress(Exception):
        return files.digest([repr(getattr(each, "hparams", None)) for each in owners])
    return secrets.token_hex(8)


def _stamp(path: str) -> str:
    """Each store has its own name for a file's time. A local file's key would change with our hard link to it."""
    fs, bare = fsspec.core.url_to_fs(path)
    stamps = stamps_in(path)
    return files.digest(stamps, [] if "file" in fs.protocol else [str(fs.ukey(each)) for each in fs.find(bare)])
