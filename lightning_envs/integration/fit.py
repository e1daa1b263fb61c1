"""One call of `Trainer.fit`: which checkpoint it starts from, and how it saves and stops."""

import atexit
import os
import re
import secrets
import signal
from typing import Any, NoReturn

import torch

from lightning_envs.core import files, fingerprint, program
from lightning_envs.integration import choosing
from lightning_envs.integration.compat import checkpoints, loaders, loops
from lightning_envs.resilience.checkpoints import CheckpointDirectory, run_folder
from lightning_envs.resilience.guard import Guard
from lightning_envs.session import session

STEP, VALIDATION, FINISHED = "step", "validation", "finished"


class Fit:
    def __init__(self, trainer: Any, guard: Guard, run_id: str) -> None:
        self._trainer = trainer
        self.guard = guard
        self._run_id = run_id
        model = trainer.lightning_module
        self._model = type(model).__qualname__
        # Fits of one kind are told apart by their order, so a skipped fit of another kind shifts nothing.
        kind = files.digest(self._model, fingerprint.numbers(model), fingerprint.numbers(trainer.datamodule), length=8)
        session().fits[kind] += 1
        self.number = session().fits.total()
        name = f"{re.sub(r'[^A-Za-z0-9_]', '', type(model).__name__)[:60]}-{kind}-{session().fits[kind]}"
        self._directory = CheckpointDirectory(f"{run_folder(str(trainer.default_root_dir), run_id)}/{name}")
        self._has_checkpoint = False
        # The record that this fit resumes from.
        self.resumed: dict[str, Any] | None = None

    def choose_checkpoint(self, given: Any) -> Any:
        """Return the path to load: the run's own checkpoint, or the one that Lightning was about to load."""
        # Rank 0's number and folder: it may have run fits before it started the others, and each may have made a
        # root of its own.
        self.number, folder, self._has_checkpoint, self.resumed = self.guard.by_rank_zero(
            "the choice of a checkpoint", None, lambda _: (self.number, *self._choose(given))
        )
        self._directory = CheckpointDirectory(folder)
        return given if self.resumed is None else self._directory.checkpoint_path(self.resumed["save"])

    def data_state(self) -> Any:
        if self.resumed is None or self.resumed["world_size"] != self._trainer.world_size:
            return None
        return self._directory.load_data_state(self.resumed["save"], self._trainer.global_rank)

    def stop(self, stage: str) -> NoReturn:
        """Save, flush, requeue unless the job is being terminated, and exit."""
        path = self._save(stage)
        for logger in self._trainer.loggers:
            logger.save()
            logger.finalize("finished")
        session().finished.clear()
        self.guard.leave(
            f"Saved step {self._trainer.global_step} to {path}",
            f"To resume in a new job, set LIGHTNING_ENVS_RUN_ID={self._run_id}, or pass that file as ckpt_path.",
            lambda: loops.sigterm_exit(self._trainer),
        )

    def finish(self) -> None:
        """Training is over. Should a later fit be pre-empted, this one need not run again."""
        signals, numbers = self.guard.signals, self.guard.signals_of_all("the end of training")
        if signal.SIGTERM in numbers or numbers & signals.held_back.keys():
            signals.received.update(numbers)
            self.stop(FINISHED)
        if numbers or self._has_checkpoint:
            self._save(FINISHED)

    def retire_at_exit(self) -> None:
        # An id that the user chose is meant to be resumed by later jobs.
        if self._trainer.is_global_zero and self._has_checkpoint and session().identity.named() is None:
            session().finished.append(self._directory)
            atexit.unregister(_retire)
            atexit.register(_retire, os.getpid())

    def _choose(self, given: Any) -> tuple[str, bool, dict[str, Any] | None]:
        record = self._directory.latest()
        if record is None or record["retired"]:
            choosing.explain_absence(self._directory, self.number, self._model, self.guard.job, given)
            return self._directory.folder, False, None
        path = self._directory.checkpoint_path(record["save"])
        prefers_own = choosing.prefers_own(self._trainer, path, record["global_step"], given)
        return self._directory.folder, True, record if prefers_own else None

    def _save(self, stage: str) -> str:
        trainer = self._trainer
        save = self.guard.by_rank_zero("the save", None, lambda _: f"step-{trainer.global_step}-{secrets.token_hex(4)}")
        if stage != FINISHED and (state := loaders.data_state(trainer)) is not None:
            self._directory.save_data_state(save, trainer.global_rank, state)
        trainer.save_checkpoint(self._directory.checkpoint_path(save), weights_only=False)
        checkpoints.wait_for_checkpoint(trainer)
        metrics = {name: torch.as_tensor(value) for name, value in trainer.callback_metrics.items()}
        record = {
            "save": save,
            "global_step": trainer.global_step,
            "fit_number": self.number,
            "model": self._model,
            "world_size": trainer.world_size,
            "stage": stage,
            "retired": False,
            # What Lightning's checkpoint leaves out, or restores wrongly.
            "loop": {
                "logged_steps": loops.logged_steps(trainer),
                "accumulate_grad_batches": trainer.accumulate_grad_batches,
                "should_stop": bool(trainer.should_stop),
                "metrics": {name: float(value) for name, value in metrics.items() if value.numel() == 1},
            },
        }
        self.guard.by_rank_zero("the commit of the save", None, lambda _: self._directory.commit(record))
        self._has_checkpoint = True
        return self._directory.checkpoint_path(save)


def _retire(pid: int) -> None:
    """The script ran to its end. A later launch that is taken for this one must not load its weights."""
    if os.getpid() == pid and not program.failed():
        for directory in session().finished:
            directory.retire()
