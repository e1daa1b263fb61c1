"""One call of `Trainer.fit`: which checkpoint it starts from, and how it saves and stops."""

import atexit
import contextlib
import os
import pickle
import re
import secrets
import signal
from collections import Counter
from typing import Any, NoReturn

import torch

from lightning_envs.core import files, fingerprint, program
from lightning_envs.core.log import log
from lightning_envs.integration import choosing
from lightning_envs.integration.compat import approximate, callbacks, checkpoints, loggers, loops
from lightning_envs.integration.resume.recording import Recording
from lightning_envs.integration.resume.resumption import FINISHED, Resumption, Save, resumption_of
from lightning_envs.resilience import torch_internals
from lightning_envs.resilience.checkpoints import CheckpointDirectory, directories_of, run_folder
from lightning_envs.resilience.guard import Guard
from lightning_envs.session import session


class Fit:
    def __init__(self, trainer: Any, guard: Guard, run_id: str) -> None:
        self.trainer = trainer
        self.guard = guard
        self.recording = Recording(trainer, guard, records_data=_knows_torch())
        # What is left to do to carry on from a save of ours.
        self.resumption: Resumption | None = None
        # Ends when training begins.
        self.setting_up = contextlib.ExitStack()
        self.number = 0
        self._run_id = run_id
        self._run_folder = run_folder(str(trainer.default_root_dir), run_id)
        self._model = type(trainer.lightning_module).__qualname__
        self._name_before_setup = self._name(session().fits_before_setup)
        self._directory: CheckpointDirectory
        self._has_checkpoint = False

    def before_setup(self) -> None:
        """Loggers start, and data may be split, before the hyperparameters are final and a checkpoint is chosen."""
        trainer = self.trainer
        found = self.guard.by_rank_zero("the search for an earlier start", None, lambda _: self._earlier_start())
        save = Save(CheckpointDirectory(found[0]), found[1]) if found else None
        state = save.part(f"rank-{trainer.global_rank}", torch.device("cpu")) if save else None
        self.recording.start(state["start"] if state else {})
        if save or self.guard.job.attempt:
            callbacks.allow_saved_config(trainer)
        if save:
            tables = save.part("tables") if trainer.is_global_zero else None
            final = loggers.go_on(trainer, save.record["loggers"], tables or [None] * len(trainer.loggers))
            self.setting_up.enter_context(loggers.muted(final, "log_hyperparams"))

    def choose_checkpoint(self, given: Any) -> str | None:
        """Return the run's own checkpoint if that is to be loaded, and not the one that Lightning was `given`."""
        self._directory = CheckpointDirectory(f"{self._run_folder}/{self._name(session().fits)}")
        self.number = session().fits.total()
        # Rank 0's number and folder: it may have run fits before it started the others, and each may have made a
        # root of its own.
        self.number, folder, self._has_checkpoint, record = self.guard.by_rank_zero(
            "the choice of a checkpoint", None, lambda _: (self.number, *self._choose(given))
        )
        self._directory = CheckpointDirectory(folder)
        if record is None:
            return None
        save = Save(self._directory, record)
        self.resumption = resumption_of(self.trainer, self.guard, self.recording, save)
        return save.path

    def stop(self, stage: str) -> NoReturn:
        """Save, flush, requeue unless the job is being terminated, and exit."""
        self.guard.close()
        path = self._save(stage)
        for logger in self.trainer.loggers:
            logger.finalize("finished")
        session().finished.clear()
        self.guard.leave(
            f"Saved step {self.trainer.global_step} to {path}",
            f"To resume in a new job, set LIGHTNING_ENVS_RUN_ID={self._run_id}, or pass that file as ckpt_path.",
            lambda: loops.sigterm_exit(self.trainer),
        )

    def finish(self, *, was_signalled: bool) -> None:
        """Training is over. Should a later fit be pre-empted, this one need not run again."""
        if not (was_signalled or self._has_checkpoint):
            return
        # The script's hooks may keep a rank for long, and our timeout bounds only our own waits.
        self.trainer.strategy.barrier()
        signals, numbers = self.guard.signals, self.guard.signals_of_all("the end of training")
        if signal.SIGTERM in numbers or numbers & signals.held_back.keys():
            signals.received.update(numbers)
            self.stop(FINISHED)
        self._save(FINISHED)

    def close(self) -> None:
        self.guard.close()
        self.setting_up.close()
        if self.recording.data is not None:
            self.recording.data.detach()

    def retire_at_exit(self) -> None:
        # An id that the user chose is meant to be resumed by later jobs.
        if self.trainer.is_global_zero and self._has_checkpoint and session().identity.named() is None:
            session().finished.append(self._directory)
            atexit.unregister(_retire)
            atexit.register(_retire, os.getpid())

    def _name(self, fits: Counter[str]) -> str:
        """Fits of one kind are told apart by their order, so a skipped fit of another kind shifts nothing."""
        model, data = self.trainer.lightning_module, self.trainer.datamodule
        kind = files.digest(self._model, fingerprint.numbers(model), fingerprint.numbers(data), length=8)
        fits[kind] += 1
        return f"{re.sub(r'[^A-Za-z0-9_]', '', type(model).__name__)[:60]}-{kind}-{fits[kind]}"

    def _earlier_start(self) -> tuple[str, dict[str, Any]] | None:
        for directory in directories_of(self._run_folder):
            record = directory.latest()
            if record and not record["retired"] and record.get("name_before_setup") == self._name_before_setup:
                return directory.folder, record
        return None

    def _choose(self, given: Any) -> tuple[str, bool, dict[str, Any] | None]:
        record = self._directory.latest()
        if record is None or record["retired"]:
            choosing.explain_absence(self._directory, self.number, self._model, self.guard.job, given)
            return self._directory.folder, False, None
        path = self._directory.checkpoint_path(record["save"])
        prefers_own = choosing.prefers_own(self.trainer, path, record["global_step"], given)
        return self._directory.folder, True, record if prefers_own else None

    def _save(self, stage: str) -> str:
        trainer = self.trainer
        save = self.guard.by_rank_zero("the save", None, lambda _: f"step-{trainer.global_step}-{secrets.token_hex(4)}")
        self._save_own_state(save, stage)
        trainer.save_checkpoint(self._directory.checkpoint_path(save), weights_only=False)
        checkpoints.wait_for_checkpoint(trainer)
        for logger in trainer.loggers:
            logger.save()
        self.guard.by_rank_zero("the commit of the save", None, lambda _: self._commit(save, stage))
        self._has_checkpoint = True
        return self._directory.checkpoint_path(save)

    def _save_own_state(self, save: str, stage: str) -> None:
        rank, state = self.trainer.global_rank, self.recording.state(is_finished=stage == FINISHED)
        if state["data"] is None and stage != FINISHED and (data := approximate.data_state(self.trainer)) is not None:
            self._directory.save_part(save, f"data-{rank}", data)
        try:
            self._directory.save_part(save, f"rank-{rank}", state)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            log.warning("The resume will not be exact, since a batch or a loader's state cannot be saved: %s", error)

    def _commit(self, save: str, stage: str) -> None:
        trainer = self.trainer
        if any(tables := loggers.tables(trainer)):
            self._directory.save_part(save, "tables", tables)
        record = {
            "save": save,
            "global_step": trainer.global_step,
            "fit_number": self.number,
            "model": self._model,
            "name_before_setup": self._name_before_setup,
            "world_size": trainer.world_size,
            "stage": stage,
            "retired": False,
            "loggers": loggers.identities(trainer),
            "loop": approximate.loop_state(trainer),
        }
        self._directory.commit(record)


def _knows_torch() -> bool:
    if missing := torch_internals.missing_names():
        session().warn_once(
            f"lightning_envs does not know this release of torch (its DataLoader lacks {', '.join(sorted(missing))}), "
            "so a resume will be at the right step, but not exact. Upgrade lightning-envs."
        )
    return not missing


def _retire(pid: int) -> None:
    """The script ran to its end. A later launch that is taken for this one must not load its weights."""
    if os.getpid() == pid and not program.failed():
        for directory in session().finished:
            directory.retire()
