"""One call of `Trainer.fit`: how it starts, stops and ends."""

import atexit
import contextlib
import os
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch

from lightning_envs.core import program, roles
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.log import log
from lightning_envs.integration import saving
from lightning_envs.integration.choosing import Choice
from lightning_envs.integration.compat import callbacks, checkpoints, loggers, loops
from lightning_envs.integration.resume.recording import Recording
from lightning_envs.integration.resume.resumption import Resumption, resumption_of
from lightning_envs.resilience import torch_internals
from lightning_envs.resilience.checkpoints import FINISHED, CheckpointDirectory, Save
from lightning_envs.resilience.guard import Guard
from lightning_envs.runs import progress
from lightning_envs.session import session

# Loads the run's own checkpoint at the path, or with None what the script asked for.
Load = Callable[[str | None], None]


class Fit:
    def __init__(self, trainer: Any, guard: Guard, run_id: str) -> None:
        self.trainer = trainer
        self.guard = guard
        self.choice = Choice(trainer, guard.job, run_id)
        self.recording = Recording(trainer, guard, records_data=_knows_torch())
        # What is left to do to carry on from a save of ours.
        self.resumption: Resumption | None = None
        # Ends when training begins.
        self.setting_up = contextlib.ExitStack()
        self.first_step = 0
        self._run_id = run_id
        self._directory: CheckpointDirectory | None = None
        self._load: Load | None = None
        self._given_path: object = None
        self._has_checkpoint = self._has_resumed = self._has_loaded_given = False

    def before_setup(self) -> None:
        """Loggers start, and data may be split, before the hyperparameters are final and a checkpoint is chosen."""
        trainer = self.trainer
        save = _unpacked(
            self._rank_zeros("the search for an earlier start", lambda: _packed(self.choice.earlier_start()))
        )
        state = save.part(f"rank-{trainer.global_rank}", torch.device("cpu")) if save else None
        self.recording.start(state["start"] if state else {})
        if save or self.guard.job.attempt:
            callbacks.allow_saved_config(trainer)
        if save:
            tables = save.part("tables") if trainer.is_global_zero else None
            final = loggers.go_on(trainer, save.record["loggers"], tables or [None] * len(trainer.loggers))
            self.setting_up.enter_context(loggers.muted(final, "log_hyperparams"))

    def restore_modules(self, given: Any, options: dict[str, Any], load: Load) -> None:
        """Ours is loaded over the script's, and only once the optimizers are known to be those that it had."""

        def search() -> list[Any]:
            own = self.choice.candidate(given, options)
            return [own and own.record["format"], self.choice.can_read_given]

        self.choice.note_setup()
        own_format, can_read_given = self._rank_zeros("the search for a checkpoint", search)
        self._load = load
        # Format 1 says nothing of the optimizers, and leaves it to callbacks to add their groups in time.
        if own_format == 1:
            self.decide()
        elif own_format is None or can_read_given:
            load(None)
            self._load = load if own_format else None
            self._has_loaded_given, self._given_path = True, self.trainer.ckpt_path

    def restore_training(self) -> None:
        # Another checkpoint that is being loaded is a Tuner's, which is undoing its trial steps.
        if not checkpoints.is_loading(self.trainer) or self.trainer.ckpt_path == self._given_path:
            self.decide()

    def decide(self) -> None:
        if self._directory is not None:
            return

        def decide() -> list[Any]:
            directory, own, loads = self.choice.decide()
            return [self.choice.number, directory.folder, own is not None, _packed(own if loads else None)]

        # Rank 0's number and folder: it may have run fits before it started the others, and each may have made a
        # root of its own.
        self.choice.number, folder, self._has_checkpoint, chosen = self._rank_zeros(
            "the choice of a checkpoint", decide
        )
        self._directory, save = CheckpointDirectory(folder), _unpacked(chosen)
        if (load := self._load) is None:
            return
        if save is not None:
            self._has_resumed = True
            self.resumption = resumption_of(self.trainer, self.guard, self.recording, save)
            self.resumption.restore_modules(lambda: load(save.path))
        elif not self._has_loaded_given:
            load(None)

    def stop(self, stage: str) -> NoReturn:
        """Save, flush, requeue unless the job is being terminated, and exit."""
        self.guard.close()
        try:
            path = self._save(stage)
        except saving.SaveFailed as failure:
            if signal.SIGTERM not in self.guard.signals_of_all("the failed save"):
                raise LaunchError(
                    f"{failure}, so the job is not requeued.\nMake room there, and submit again."
                ) from None
            log.error("Got SIGTERM. %s.", failure)
            raise loops.sigterm_exit(self.trainer) from None
        for logger in self.trainer.loggers:
            logger.finalize("finished")
        session().finished.clear()
        self.guard.leave(
            f"Saved step {self.trainer.global_step} to {path}",
            f"To resume in a new job, set LIGHTNING_ENVS_RUN_ID={self._run_id}, or pass that file as ckpt_path.",
            lambda status: loops.sigterm_exit(self.trainer, status),
            self._note_stop() if self.trainer.is_global_zero else None,
        )

    def finish(self, *, was_signalled: bool) -> None:
        """Training is over. Should a later fit be pre-empted, this one need not run again."""
        # A search goes on with its next trial, and never returns to one that was interrupted.
        if self.trainer.is_global_zero and (self._has_resumed or self._got_further() or roles.is_in_a_trial()):
            progress.note_progress(session().identity.notes(self.guard.job))
        if not (was_signalled or self._has_checkpoint):
            return
        # The script's hooks may keep a rank for long, and our timeout bounds only our own waits.
        self.trainer.strategy.barrier()
        signals, numbers = self.guard.signals, self.guard.signals_of_all("the end of training")
        if signal.SIGTERM in numbers or numbers & signals.held_back.keys():
            signals.received.update(numbers)
            self.stop(FINISHED)
        try:
            self._save(FINISHED)
        except saving.SaveFailed as failure:
            if self.trainer.is_global_zero:
                log.warning("%s. The fit is finished, but a requeue would repeat its end.", failure)

    def close(self) -> None:
        self.guard.close()
        self.setting_up.close()
        if self.recording.data is not None:
            self.recording.data.detach()

    def retire_at_exit(self) -> None:
        # An id that the user chose is meant to be resumed by later jobs.
        is_unnamed = session().identity.named() is None
        if self.trainer.is_global_zero and self._directory and self._has_checkpoint and is_unnamed:
            session().finished.append(self._directory)
            atexit.unregister(_retire)
            atexit.register(_retire, program.outermost_frame(), os.getpid())

    def _rank_zeros(self, topic: str, find: Callable[[], Any]) -> Any:
        return self.guard.by_rank_zero(topic, None, lambda _: find())

    def _got_further(self) -> bool:
        """By a save of ours, or by a checkpoint of the script's that is ahead of the last attempt's."""
        last = progress.last_first_step(session().identity.notes(self.guard.job))
        goes_on = self._has_resumed or (last is not None and self.first_step > last)
        return goes_on and self.trainer.global_step > self.first_step

    def _note_stop(self) -> str | None:
        notes = session().identity.notes(self.guard.job)
        if self._got_further():
            progress.note_progress(notes)
        return progress.note_stop(notes, self.first_step, self.choice.description)

    def _save(self, stage: str) -> str:
        assert self._directory is not None
        fields = {"stage": stage, **self.choice.fields()}
        path = saving.save(self.trainer, self.guard, self.recording, self._directory, fields)
        self._has_checkpoint = True
        if self.trainer.is_global_zero:
            self.choice.note_save()
        return path


def _packed(save: Save | None) -> list[Any] | None:
    """For the other ranks, which do not need the description."""
    return None if save is None else [save.directory.folder, {**save.record, "fit": {}}]


def _unpacked(packed: list[Any] | None) -> Save | None:
    return None if packed is None else Save(CheckpointDirectory(packed[0]), packed[1])


def _knows_torch() -> bool:
    if missing := torch_internals.missing_names():
        session().warn_once(
            f"lightning_envs does not know this release of torch (its DataLoader lacks {', '.join(sorted(missing))}), "
            "so a resume will be at the right step, but not exact. Upgrade lightning-envs."
        )
    return not missing


def _retire(frame: FrameType, pid: int) -> None:
    """If the script ran to its end, a later launch that is taken for this one must not load its weights.

    After `sys.exit` it may have failed, so its checkpoints stay in use unless the launch is in doubt.
    """
    if os.getpid() == pid and not program.failed():
        for directory in session().finished:
            with contextlib.suppress(OSError):
                directory.amend(**{"retired" if program.has_returned(frame) else "exited": True})
