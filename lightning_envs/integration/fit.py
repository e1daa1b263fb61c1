"""One call of `Trainer.fit`: how it starts, stops and ends."""

import atexit
import contextlib
import os
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import torch

from lightning_envs.api import watching
from lightning_envs.core import program, roles, settings
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.log import log
from lightning_envs.integration import save_hooks
from lightning_envs.integration.choosing import Choice
from lightning_envs.integration.compat import callbacks, checkpoints, loggers, loops
from lightning_envs.integration.following import Follower
from lightning_envs.integration.resume.early_hooks import EarlyHooks
from lightning_envs.integration.resume.recording import Recording
from lightning_envs.integration.resume.resumption import Resumption, resumption_of
from lightning_envs.integration.saving import SaveFailed, Saver
from lightning_envs.integration.script_files import ScriptFiles
from lightning_envs.resilience import leaving, torch_internals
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
        # Made once it is decided where this fit starts from.
        self.saver: Saver | None = None
        self.follower: Follower | None = None
        self.script_files: ScriptFiles | None = None
        self.save_every: float | None = None
        self._saves_its_end = False
        self._load: Load | None = None
        self._early_hooks = EarlyHooks(trainer)
        self._given_path: object = None
        self._has_checkpoint = self._has_resumed = self._has_loaded_given = False

    def before_setup(self) -> None:
        """Loggers start, and data may be split, before the hyperparameters are final and a checkpoint is chosen."""
        trainer = self.trainer
        # A script may skip the fits that it has finished, and this one would then be taken for the last.
        if (last := session().dispensable.pop(self.choice.kind, None)) is not None:
            last.remove()
        # The script has caught the exception, as for a pruned trial, so that fit's files are its results.
        failed, session().failed = session().failed, None
        if failed is not None:
            failed.remove_written()
        packed, self.save_every, self._saves_its_end = self._rank_zeros(
            "the search for an earlier start",
            lambda: [_packed(self.choice.earlier_start()), settings.save_every(), self._will_be_started_again()],
        )
        save = _unpacked(packed)
        state = save.part(f"rank-{trainer.global_rank}", torch.device("cpu")) if save else None
        self.recording.start(state["start"] if state else {})
        if save or self.guard.job.attempt or self.guard.job.restarts:
            callbacks.allow_saved_config(trainer)
        if save:
            tables = save.part("tables") if trainer.is_global_zero else None
            tables, is_finished = tables or [None] * len(trainer.loggers), save.record["stage"] == FINISHED
            final = loggers.go_on(trainer, save.record["loggers"], tables, keeps_later_rows=is_finished)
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
        if self.saver is not None:
            return

        def decide() -> list[Any]:
            directory, own, loads = self.choice.decide()
            return [self.choice.number, directory.folder, own is not None, _packed(own if loads else None)]

        # Rank 0's number and folder: it may have run fits before it started the others, and each may have made a
        # root of its own.
        self.choice.number, folder, self._has_checkpoint, chosen = self._rank_zeros(
            "the choice of a checkpoint", decide
        )
        self.saver = Saver(self.trainer, self.guard, self.recording, self.choice, CheckpointDirectory(folder))
        self.follower = Follower(self.trainer, self.saver)
        self.script_files = ScriptFiles(self.trainer, self.choice, self.saver.directory)
        save = _unpacked(chosen)
        self.saver.latest = self.choice.resumed
        load = self._load
        if load is not None and save is None and not self._has_loaded_given:
            load(None)
        self.recording.starting_path = None if self.trainer.ckpt_path is None else str(self.trainer.ckpt_path)
        if load is not None and save is not None:
            self._has_resumed = True
            watching.note_save(save.record["global_step"], save.path)
            self.resumption = resumption_of(self.trainer, self.guard, self.recording, save)
            self.resumption.restore_modules(lambda: load(save.path), self._early_hooks)

    def stop(self, stage: str) -> NoReturn:
        """Save, flush, requeue unless the job is being terminated, and exit."""
        self.guard.close()
        try:
            path = self._save(stage)
        except SaveFailed as failure:
            if signal.SIGTERM not in self.guard.signals_of_all("the failed save"):
                is_the_hooks = save_hooks.FAILED in str(failure)
                fix = "The hook must work at any step. Mend it" if is_the_hooks else "Make room there"
                raise LaunchError(f"{failure}, so the job is not requeued.\n{fix}, and submit again.") from None
            log.error("Got SIGTERM. %s.", failure)
            watching.end()
            watching.note_end("terminated")
            leaving.sit_out_the_grace(self.guard)
            raise loops.sigterm_exit(self.trainer) from None
        for logger in self.trainer.loggers:
            logger.finalize("finished")
        session().finished.clear()
        session().dispensable.clear()
        watching.end()
        leaving.leave(
            self.guard,
            f"Saved step {self.trainer.global_step} to {path}",
            self._how_to_resume(),
            lambda status: loops.sigterm_exit(self.trainer, status),
            self._note_stop() if self.trainer.is_global_zero else None,
            watching.note_end,
        )

    def finish(self, *, was_signalled: bool) -> None:
        """Training is over. Should a later fit be pre-empted, this one need not run again."""
        # A search goes on with its next trial, and never returns to one that was interrupted.
        if self.trainer.is_global_zero and (self._has_resumed or self._got_further() or roles.is_in_a_trial()):
            progress.note_progress(session().identity.notes(self.guard.job))
        assert self.follower is not None
        is_saved = was_signalled or self._has_checkpoint or self._saves_its_end
        if is_saved or self.follower.base is not None:
            self.guard.wait_for_all("the end of the fit")
        if not is_saved:
            if self.follower.base is not None:
                self.follower.follow(FINISHED)
            return
        signals, numbers = self.guard.signals, self.guard.signals_of_all("the end of training")
        if signal.SIGTERM in numbers or numbers & signals.held_back.keys():
            signals.received.update(numbers)
            self.stop(FINISHED)
        try:
            self._save(FINISHED)
        except SaveFailed as failure:
            if self.trainer.is_global_zero:
                log.warning("%s. The fit is finished, but a requeue would repeat its end.", failure)

    def close(self) -> None:
        self.guard.close()
        self.setting_up.close()
        if self.recording.data is not None:
            self.recording.data.detach()

    def retire_at_exit(self) -> None:
        if not self.trainer.is_global_zero or self.saver is None or self.script_files is None:
            return
        self.script_files.forget()
        if not self._has_checkpoint and self.saver.latest is not None and "base" in self.saver.latest:
            self.saver.directory.unlink_base(self.saver.latest)
            session().dispensable[self.choice.kind] = self.saver.directory
        # An id that the user chose is meant to be resumed by later jobs.
        elif self._has_checkpoint and session().identity.named() is None:
            session().finished.append(self.saver.directory)
        else:
            return
        atexit.unregister(_retire)
        atexit.register(_retire, program.outermost_frame(), os.getpid())

    def _how_to_resume(self) -> str:
        setting, submission = f"{settings.RUN_ID}={self._run_id}", self.guard.scheduler._submission
        example = f" (`{submission.format(setting)}`)" if submission else ""
        return f"To resume in a new job, set {setting}{example}, or pass that file as ckpt_path."

    def _will_be_started_again(self) -> bool:
        """By a later stage's requeue, or as the next link of a chain."""
        is_link = self.guard.job.array is not None and session().identity.named() is not None
        return is_link or not settings.requeues() or settings.save_every() is not None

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
        assert self.saver is not None
        path = self.saver.save(stage)
        self._has_checkpoint = True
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
        for directory in session().dispensable.values():
            with contextlib.suppress(OSError):
                directory.remove() if program.has_returned(frame) else directory.amend(exited=True)
