"""The saves of one fit, by all ranks together: at a stop, by the clock, and after the script's own."""

import contextlib
import copy
import pickle
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_envs.api import watching
from lightning_envs.core.log import log
from lightning_envs.integration import bases, save_hooks
from lightning_envs.integration.bases import Base
from lightning_envs.integration.choosing import Choice
from lightning_envs.integration.compat import approximate, checkpoints, loggers
from lightning_envs.integration.resume.recording import Recording
from lightning_envs.integration.writing import Writing
from lightning_envs.resilience.checkpoints import FINISHED, CheckpointDirectory, Save
from lightning_envs.resilience.guard import Guard
from lightning_envs.resilience.snapshot import Snapshot
from lightning_envs.resilience.spare import Spare, Stride
from lightning_envs.runs import progress
from lightning_envs.session import session


class SaveFailed(Exception):
    """Raised on all ranks. The save before is still whole."""


class Saver:
    def __init__(
        self, trainer: Any, guard: Guard, recording: Recording, choice: Choice, directory: CheckpointDirectory
    ) -> None:
        self._trainer = trainer
        self._guard = guard
        self._recording = recording
        self._choice = choice
        self.directory = directory
        # On rank 0: the record of the last save that is known to be whole.
        self.latest: dict[str, Any] | None = None
        self._has_failed = self._has_saved_by_the_clock = False
        # Lightning is saving for us, or for a ModelCheckpoint that we follow.
        self.is_known_save = False
        # On rank 0: a save that is being written or held. It alone changes `latest` until it has ended.
        self._in_flight: Writing | None = None
        self._snapshot: Snapshot | None = None
        self.stride = Stride()

    def save(self, stage: str) -> str:
        """The last save of this process. Return the checkpoint's path."""
        self.wait_for_save_on_all_ranks()
        return self._save(stage, None, goes_on=False)

    def save_and_go_on(self, stage: str, *, is_spare: bool) -> None:
        """Only rank 0 knows a spare from a periodic save."""
        # The script's hooks may keep a rank for long, and our timeout bounds only our own waits.
        self._trainer.strategy.barrier()
        self.wait_for_save_on_all_ranks()
        # A signal may have come during that wait, and the stop must not have to wait for a further save.
        if self._guard.signals_of_all("the periodic save"):
            return
        with self._surviving():
            self._save(stage, None, goes_on=True, spare=Spare(self.stride) if is_spare else None)
        self._has_saved_by_the_clock = True

    def save_after(self, base: Base, stage: str) -> None:
        """Add to the script's checkpoint what a resume needs beside it."""
        with self._surviving():
            self._save(stage, base, goes_on=True)

    def can_take_spare(self) -> bool:
        """Training must not wait for a write."""
        return checkpoints.saves_plainly(self._trainer) and not (self._in_flight and self._in_flight.is_busy)

    def close(self) -> None:
        if self._in_flight is not None:
            self._in_flight.wait_for_last_save()
        self._snapshot = None

    def wait_for_save_on_all_ranks(self) -> None:
        if self._has_saved_by_the_clock:
            if self._in_flight is not None:
                self._in_flight.wait_for_save()
                self._in_flight = None
            self._guard.wait_for_all("the end of the save before")

    def at_rest(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._in_flight is None else self._in_flight.at_rest()

    def note_outdated(self) -> None:
        """The script has saved, and we add nothing. A `ckpt_path` of its own may now be far ahead of our save."""
        if self.latest is not None and "base" in self.latest and not self.latest.get("outdated"):
            self.latest["outdated"] = True
            with contextlib.suppress(OSError):
                self.directory.amend(outdated=True)

    @contextlib.contextmanager
    def knowing_the_save(self) -> Iterator[None]:
        self.is_known_save = True
        try:
            yield
        finally:
            self.is_known_save = False

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except SaveFailed as failure:
            if self._trainer.is_global_zero and not self._has_failed:
                log.warning("%s. Training goes on, but a restart would go back to an earlier save.", failure)
            self._has_failed = True
            self.note_outdated()

    def _save(self, stage: str, base: Base | None, *, goes_on: bool, spare: Spare | None = None) -> str:
        with watching.saving(), self.knowing_the_save():
            return self._write_and_commit(stage, base, spare, goes_on=goes_on)

    def _write_and_commit(self, stage: str, base: Base | None, spare: Spare | None, *, goes_on: bool) -> str:
        trainer, guard, directory, step = self._trainer, self._guard, self.directory, self._trainer.global_step
        name = guard.by_rank_zero("the save", None, lambda _: f"step-{step}-{secrets.token_hex(4)}")
        unwritten: list[Any] = []
        failure = None
        writes: list[Callable[[], None]] = [
            lambda: self._write_own_state(name, stage),
            lambda: self._write_checkpoint(name, base, unwritten if goes_on and trainer.is_global_zero else None),
        ]
        for write in writes:
            # The second holds collectives, so this rank must not leave it out.
            try:
                write()
            except Exception as error:
                failure = failure or f"rank {trainer.global_rank}: {error}"
        self._flush_loggers()

        def failed(cause: object) -> SaveFailed:
            return SaveFailed(f"Step {step} could not be saved in {directory.folder} ({cause})")

        def write_later(publish: Callable[[], None]) -> None:
            with self._surviving():
                try:
                    directory.save_checkpoint(name, unwritten.pop().write)
                    publish()
                except Exception as error:
                    directory.discard(name)
                    # torch's writer fails once more as it closes, and that error does not name the cause.
                    raise failed(error.__context__ if isinstance(error.__context__, OSError) else error) from None

        def commit(failures: list[str | None]) -> str | None:
            try:
                if (first := next(filter(None, failures), None)) is None:
                    publish = self._prepare_commit(name, stage, base, goes_on=goes_on)
                    if unwritten:
                        self._in_flight = Writing(directory, name, lambda: write_later(publish), spare)
                    else:
                        publish()
                    return None
            except OSError as error:
                first = str(error)
            directory.discard(name)
            return first

        if (failure := guard.by_rank_zero("the commit of the save", failure, commit)) is not None:
            raise failed(failure)
        return directory.checkpoint_path(name)

    def _write_checkpoint(self, name: str, base: Base | None, unwritten: list[Any] | None) -> None:
        """Given a list, the checkpoint may be added to that instead."""
        path = self.directory.checkpoint_path(name)

        def write_now(state: dict[str, Any]) -> None:
            self.directory.save_checkpoint(name, lambda file: torch.save(state, file))

        # The script's hooks may draw, and would not have run in stock Lightning.
        with (
            self._recording.keeping_random_states(),
            save_hooks.saving(self._trainer, warns_of_exports=base is None),
        ):
            if base is not None:
                bases.write(self._trainer, base, self.directory, name)
            elif unwritten is None:
                # Lightning would first build the whole file in memory, and then perhaps copy it from a temporary one.
                checkpoints.save_by(self._trainer, path, write_now)
            else:
                checkpoints.save_by(self._trainer, path, lambda state: unwritten.append(self._copy(state)))

    def _flush_loggers(self) -> None:
        """A logger whose server is down must not cost the save."""
        for logger in self._trainer.loggers:
            try:
                logger.save()
            except Exception as error:
                if session().first_time("a logger that cannot be flushed"):
                    log.warning("%s could not be flushed, and may lack some steps: %s", type(logger).__name__, error)

    def _copy(self, state: dict[str, Any]) -> Snapshot:
        """The save before has been written or dropped by now."""
        self._snapshot = Snapshot(state, self._snapshot)
        return self._snapshot

    def _write_own_state(self, name: str, stage: str) -> None:
        trainer, state = self._trainer, self._recording.state(is_finished=stage == FINISHED)
        if state["data"] is None and stage != FINISHED and (data := approximate.data_state(trainer)) is not None:
            self.directory.save_part(name, f"data-{trainer.global_rank}", data)
        try:
            self.directory.save_part(name, f"rank-{trainer.global_rank}", state)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            if session().first_time("a state that cannot be saved"):
                log.warning("A resume will not be exact, since a batch or a loader's state cannot be saved: %s", error)

    def _prepare_commit(self, name: str, stage: str, base: Base | None, *, goes_on: bool) -> Callable[[], None]:
        """What is returned no longer reads the Trainer, which may have gone on by then."""
        trainer, step, notes = self._trainer, self._trainer.global_step, session().identity.notes(self._guard.job)
        if any(tables := loggers.tables(trainer)):
            self.directory.save_part(name, "tables", tables)
        record = {
            **{"save": name, "stage": stage, "global_step": step, "world_size": trainer.world_size},
            **{"retired": False, "loggers": loggers.identities(trainer), "loop": approximate.loop_state(trainer)},
            **self._choice.fields(),
            **(bases.fields(trainer, base) if base else {}),
        }
        # Before the commit: a kill right after it must not leave a save that no later attempt can find.
        self._choice.note_save()
        record = copy.deepcopy(record)

        def publish() -> None:
            self.latest = self.directory.commit(record, self.latest if goes_on else None)
            self._has_failed = False
            watching.note_save(step, Save(self.directory, self.latest).path, f"{self.directory.folder}/{name}")
            # The save counts by now, so nothing may fail it.
            with contextlib.suppress(OSError):
                progress.note_save(notes, self._choice.number, step)

        return publish
