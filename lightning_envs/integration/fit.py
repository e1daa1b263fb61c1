"""One call of `Trainer.fit`: which checkpoint it starts from, and how it saves and stops."""

import atexit
import os
import re
import secrets
import signal
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from lightning_envs.core import files, fingerprint, processes
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.log import log
from lightning_envs.integration import private
from lightning_envs.launchers.slurm import Job
from lightning_envs.rendezvous.exchange import Post
from lightning_envs.rendezvous.roll_call import Rendezvous
from lightning_envs.resilience import checkpoints, requeue, signals
from lightning_envs.resilience.checkpoints import CheckpointDirectory
from lightning_envs.runs import identity

STEP, VALIDATION, FINISHED = "step", "validation", "finished"
_SECONDS_FOR_SLURM_TO_END_US = 5.0

_fits: Counter[str] = Counter()
_finished: list[CheckpointDirectory] = []


class Fit:
    """`rendezvous` is None for a single process."""

    def __init__(self, trainer: Any, job: Job, run_id: str, rendezvous: Rendezvous | None) -> None:
        self._trainer = trainer
        self._job = job
        self._run_id = run_id
        self.rendezvous = rendezvous
        model = trainer.lightning_module
        self._model = type(model).__qualname__
        # Fits of one kind are told apart by their order, so a skipped fit of another kind shifts nothing.
        kind = files.digest(self._model, fingerprint.numbers(model), fingerprint.numbers(trainer.datamodule), length=8)
        _fits[kind] += 1
        self.number = _fits.total()
        name = f"{re.sub(r'[^A-Za-z0-9_]', '', type(model).__name__)[:60]}-{kind}-{_fits[kind]}"
        self._directory = CheckpointDirectory(f"{checkpoints.run_folder(str(trainer.default_root_dir), run_id)}/{name}")
        self._has_checkpoint = False
        # The record that this fit resumes from.
        self.resumed: dict[str, Any] | None = None

    def choose_checkpoint(self, given: Any, given_is_hpc: bool) -> Any:
        """Return the path to load: the run's own checkpoint, or the one that Lightning was about to load."""
        # Rank 0's number and folder: it may have run fits before it started the others, and each may have made a
        # root of its own.
        self.number, folder, self._has_checkpoint, self.resumed = self._by_rank_zero(
            "the choice of a checkpoint", None, lambda _: (self.number, *self._choose(given, given_is_hpc))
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
        _finished.clear()
        # Asked after the save, since a `scancel` may have come during it.
        numbers = self._signals_of_all("the end of the save")
        saved = f"Saved step {self._trainer.global_step} to {path}"
        if signal.SIGTERM in numbers:
            self._say(f"Got SIGTERM. {saved}. Not requeueing; if Slurm does, the run resumes. {self._by_hand()}")
            raise private.sigterm_exit(self._trainer, 128 + signal.SIGTERM)
        if numbers & signals.held_back.keys():
            self._say(f"{saved}. Requeueing is up to submitit.")
            signals.received.update(numbers)
            signals.release_submitit()
        else:
            self._say(f"Got {signal.Signals(min(numbers)).name}. {saved}. Requeueing job {self._job.name}.")
            self._requeue(saved)
        # Exiting first would let the batch script go on, or the launcher kill rank 0, before Slurm acts.
        patience = Deadline(_SECONDS_FOR_SLURM_TO_END_US)
        while signal.SIGTERM not in signals.received and not patience.passed:
            time.sleep(0.05)
        raise SystemExit(128 + min(numbers))

    def finish(self) -> None:
        """Training is over. Should a later fit be pre-empted, this one need not run again."""
        numbers = self._signals_of_all("the end of training")
        if signal.SIGTERM in numbers or numbers & signals.held_back.keys():
            signals.received.update(numbers)
            self.stop(FINISHED)
        if numbers or self._has_checkpoint:
            self._save(FINISHED)

    def retire_at_exit(self) -> None:
        # An id that the user chose is meant to be resumed by later jobs.
        if self._trainer.is_global_zero and self._has_checkpoint and identity.override() is None:
            _finished.append(self._directory)
            atexit.unregister(_retire)
            atexit.register(_retire, os.getpid())

    def _choose(self, given: Any, given_is_hpc: bool) -> tuple[str, bool, dict[str, Any] | None]:
        record = self._directory.latest()
        if record is None or record["retired"]:
            self._explain_absence(given)
            return self._directory.folder, False, None
        own = f"this run's checkpoint {self._directory.checkpoint_path(record['save'])} (step {record['global_step']})"
        if given is None or given_is_hpc:
            log.info("Resuming from %s.", own)
        elif (step := private.global_step_of(self._trainer, given)) > record["global_step"]:
            log.info("Resuming from ckpt_path=%s (step %d), which is ahead of %s.", given, step, own)
            record = None
        else:
            log.info("Resuming from %s, not from ckpt_path=%s (step %s).", own, given, "unknown" if step < 0 else step)
        return self._directory.folder, True, record

    def _explain_absence(self, given: Any) -> None:
        neighbours = [
            (directory, record) for directory in self._directory.neighbours() if (record := directory.latest())
        ]
        for directory, record in neighbours:
            if record["fit_number"] == self.number and not record["retired"]:
                difference = f"the model class {record['model']}"
                if record["model"] == self._model:
                    difference = "other numeric hyperparameters"
                warnings.warn(
                    f"The checkpoint {directory.checkpoint_path(record['save'])} is from {difference}, so it is kept "
                    "but not loaded. Pass it as ckpt_path to load it anyway.",
                    stacklevel=1,
                )
        if self._job.restarts and given is None and not neighbours:
            log.warning(
                "Job %s was requeued, but %s has no checkpoint of this run, so training starts from the beginning. "
                "The command line and default_root_dir must be the same at every start.",
                self._job.name,
                os.path.dirname(self._directory.folder),
            )

    def _save(self, stage: str) -> str:
        trainer = self._trainer
        save = self._by_rank_zero("the save", None, lambda _: f"step-{trainer.global_step}-{secrets.token_hex(4)}")
        if stage != FINISHED and (state := private.data_state(trainer)) is not None:
            self._directory.save_data_state(save, trainer.global_rank, state)
        trainer.save_checkpoint(self._directory.checkpoint_path(save), weights_only=False)
        private.wait_for_checkpoint(trainer)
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
                "logged_steps": private.logged_steps(trainer),
                "accumulate_grad_batches": trainer.accumulate_grad_batches,
                "should_stop": bool(trainer.should_stop),
                "metrics": {name: float(value) for name, value in metrics.items() if value.numel() == 1},
            },
        }
        self._by_rank_zero("the commit of the save", None, lambda _: self._directory.commit(record))
        self._has_checkpoint = True
        return self._directory.checkpoint_path(save)

    def _requeue(self, saved: str) -> None:
        def ask_slurm(_: list[Any]) -> str | None:
            return "it got SIGTERM" if signal.SIGTERM in signals.received else requeue.requeue(self._job)

        try:
            failure = self._by_rank_zero("the requeue", None, ask_slurm)
        except RuntimeError:
            # The requeue has already ended a rank.
            return
        if failure is not None:
            if self._trainer.is_global_zero:
                log.error("The job was not requeued: %s\n%s. %s", failure, saved, self._by_hand())
            raise SystemExit(1)

    def _by_hand(self) -> str:
        return f"To resume in a new job, set LIGHTNING_ENVS_RUN_ID={self._run_id}, or pass that file as ckpt_path."

    def _say(self, message: str) -> None:
        if self._trainer.is_global_zero:
            log.warning("%s", message)

    def _signals_of_all(self, topic: str) -> set[int]:
        return set(self._by_rank_zero(topic, list(signals.received), lambda lists: list(set().union(*lists))))

    def _by_rank_zero(self, topic: str, data: object, decide: Callable[[list[Any]], Any]) -> Any:
        """Once all ranks are here, call `decide` on rank 0 with the data of all, and return its result everywhere."""
        if self.rendezvous is None:
            return decide([data])

        def answer(posts: list[Post]) -> list[Any]:
            return [decide([post.data for post in posts])] * len(posts)

        return self.rendezvous.ask(topic, data, answer, Deadline.start())


def _retire(pid: int) -> None:
    """The script ran to its end. A later launch that is taken for this one must not load its weights."""
    if os.getpid() == pid and not processes.failed():
        for directory in _finished:
            directory.retire()
