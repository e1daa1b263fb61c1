"""Which checkpoint a fit starts from, and where it saves. Rank 0 decides; in doubt, nothing is loaded."""

import re
import warnings
from collections import Counter
from typing import Any

from lightning_envs.core import files, fingerprint, program
from lightning_envs.core.job import Job
from lightning_envs.core.log import log
from lightning_envs.integration.compat import checkpoints
from lightning_envs.resilience.checkpoints import FINISHED, CheckpointDirectory, Save, run_folder, saves_in
from lightning_envs.session import session

# What the fit was built from, and what may set two trials apart.
_BUILD = ("parameter", "optimizer")
_TRIAL = ("arguments", "seed")


class Choice:
    def __init__(self, trainer: Any, job: Job, run_id: str) -> None:
        self._trainer = trainer
        self._job = job
        self._run_id = run_id
        self._folder = run_folder(str(trainer.default_root_dir), run_id)
        # It grows as the fit is set up. Only the parts that two descriptions have are compared.
        self.description: dict[str, Any] = {
            "model class": type(trainer.lightning_module).__qualname__,
            "arguments": program.arguments(),
            "seed": program.seed(),
            "default_root_dir": self._folder.rpartition("/requeue_checkpoints/")[0],
        }
        self._name_before_setup = self._name = self._next_name(session().fits_before_setup)
        self.number = 0
        self._given: tuple[Any, int | None] = None, None

    def note_setup(self) -> None:
        self._name, self.number = self._next_name(session().fits), session().fits.total()

    def note_optimizers(self, optimizers: list[Any]) -> None:
        """Only the first that are built: a Tuner builds them again."""
        self.description.setdefault("parameter", fingerprint.parameters(self._trainer.lightning_module))
        self.description.setdefault("optimizer", fingerprint.optimizers(optimizers))

    def fields(self) -> dict[str, Any]:
        """For the record of a save."""
        return {
            "name": self._name,
            "name_before_setup": self._name_before_setup,
            "fit_number": self.number,
            "model": self.description["model class"],
            "fit": self.description,
            "job": {
                "name": self._job.name,
                "attempt": self._job.attempt,
                "array": self._job.array,
                "task": self._job.task,
            },
        }

    def note_save(self) -> None:
        """A later attempt may have another default_root_dir."""
        notes = session().identity.notes(self._job)
        if self._folder not in (folders := notes.get(self._run_id).get("folders", [])):
            notes.put(self._run_id, folders=[*folders, self._folder])

    def earlier_start(self) -> Save | None:
        """The save that is likely to be chosen, for what must be settled before the script's `setup`."""
        session().identity.notes(self._job).mark(self._trial_in(self._job.name, self._job.attempt))
        return self._own([each for each in self._saves() if each.record.get("name_before_setup") == self._name])

    def candidate(self, given: Any, options: dict[str, Any]) -> Save | None:
        """The run's own save, unless `given`, which Lightning was about to load, is ahead of it."""
        own = self._own([each for each in self._saves() if each.name == self._name])
        is_given = given is not None and not checkpoints.is_hpc_checkpoint(self._trainer, given)
        self._given = given, checkpoints.global_step_of(self._trainer, given, options) if own and is_given else None
        return None if own is None or self._is_behind(own) else own

    @property
    def can_read_given(self) -> bool:
        return self._given[1] != -1

    def decide(self) -> tuple[CheckpointDirectory, Save | None, bool]:
        """Return where to save, the run's own save if there is one, and whether to load that. Says why."""
        saves = self._saves()
        namesakes = [each for each in saves if each.name == self._name]
        if (own := self._own(namesakes)) is not None:
            self._announce(own)
            return own.directory, own, not self._is_behind(own)
        self._explain_absence(saves)
        suffix = f"-{files.digest(self.description, length=8)}" if namesakes else ""
        return CheckpointDirectory(f"{self._folder}/{self._name}{suffix}"), None, False

    def _next_name(self, fits: Counter[str]) -> str:
        """Fits of one kind are told apart by their order, so a skipped fit of another kind shifts nothing."""
        model = self._trainer.lightning_module
        of_model, of_data = fingerprint.numbers(model), fingerprint.numbers(self._trainer.datamodule)
        self.description |= {"hyperparameter": of_model, "data module's hyperparameter": of_data}
        kind = files.digest(self.description["model class"], of_model, of_data, length=8)
        fits[kind] += 1
        return f"{re.sub(r'[^A-Za-z0-9_]', '', type(model).__name__)[:60]}-{kind}-{fits[kind]}"

    def _saves(self) -> list[Save]:
        """Those of this run that may still be loaded."""
        folders = session().identity.notes(self._job).get(self._run_id).get("folders", [])
        here = saves_in(self._folder)
        # Roots that differ in more than a timestamp are those of other trials.
        alike = (
            each for each in folders if fingerprint.without_stamps(each) == fingerprint.without_stamps(self._folder)
        )
        elsewhere = [save for folder in alike if folder != self._folder for save in saves_in(folder)]
        # So may be that of a finished fit, unless an unfinished one shared it.
        roots = {_root(each) for each in (*here, *elsewhere) if each.record["stage"] != FINISHED}
        saves = here + [each for each in elsewhere if _root(each) in roots]
        is_doubtful = session().identity.is_doubtful
        return [each for each in saves if not (each.record["retired"] or (each.record.get("exited") and is_doubtful))]

    def _own(self, namesakes: list[Save]) -> Save | None:
        fitting = [each for each in namesakes if not self._objections(each)]
        return min(fitting, key=lambda each: len(self._differences(each, *_TRIAL)), default=None)

    def _objections(self, save: Save) -> list[str]:
        """Why the save may be another trial's."""
        job = save.record.get("job", {})
        # Learning rates are often scaled with the number of ranks, and shards depend on it.
        parts = list(_BUILD) if save.record["world_size"] == self._trainer.world_size else []
        # If this trial ran in that attempt too, the differences are not just those of a new start.
        if job and session().identity.notes(self._job).is_marked(self._trial_in(job["name"], job["attempt"])):
            parts += [*_TRIAL, "default_root_dir"]
        # A script may skip the trials that it has finished.
        is_finished_here = job.get("name") == self._job.name and save.record["stage"] == FINISHED
        if is_finished_here or (self._job.array and job.get("array") and job["task"] != self._job.task):
            parts += _TRIAL
        return self._differences(save, *parts) if parts else []

    def _trial_in(self, job: str, attempt: int) -> list[object]:
        return [self._run_id, job, attempt, *(self.description[part] for part in (*_TRIAL, "default_root_dir"))]

    def _differences(self, save: Save, *parts: str) -> list[str]:
        return fingerprint.differences(save.record.get("fit", {}), self.description, *parts)

    def _is_behind(self, own: Save) -> bool:
        return self._given[1] is not None and self._given[1] > own.record["global_step"]

    def _announce(self, save: Save) -> None:
        own, (given, step) = f"this run's checkpoint {save.path} (step {save.record['global_step']})", self._given
        if self._is_behind(save):
            log.info("Resuming from ckpt_path=%s (step %s), which is ahead of %s.", given, step, own)
        elif step is None:
            log.info("Resuming from %s.", own)
        else:
            log.info("Resuming from %s, not from ckpt_path=%s (step %s).", own, given, "unknown" if step < 0 else step)
        if not self._is_behind(save) and (differences := self._differences(save)):
            log.warning("This start differs from the one that saved it: %s.", "; ".join(differences))

    def _explain_absence(self, saves: list[Save]) -> None:
        for save in saves:
            if save.name == self._name or save.record["fit_number"] == self.number:
                warnings.warn(
                    f"The checkpoint {save.path} is from {self._origin(save)}, so it is kept but not loaded"
                    f"{''.join(f'; {each}' for each in self._differences(save))}. "
                    "Pass it as ckpt_path to load it anyway.",
                    stacklevel=1,
                )
        if self._job.attempt and self._given[0] is None and not saves:
            log.warning(
                "Job %s was requeued, but %s has no checkpoint of this run, so training starts from the beginning. "
                "The command line must be the same at every start, and default_root_dir too, but for a timestamp.",
                self._job.name,
                self._folder,
            )

    def _origin(self, save: Save) -> str:
        if save.record["model"] != self.description["model class"]:
            return f"the model class {save.record['model']}"
        return "another trial" if save.name == self._name else "other numeric hyperparameters"


def _root(save: Save) -> object:
    return save.record.get("fit", {}).get("default_root_dir")
