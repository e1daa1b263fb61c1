"""Which checkpoint a fit starts from, and where it saves. Rank 0 decides; in doubt, nothing is loaded."""

import contextlib
import functools
import posixpath
import re
import warnings
from collections import Counter
from typing import Any

from lightning_envs.core import files, fingerprint, program, settings
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.job import Job
from lightning_envs.core.log import log
from lightning_envs.integration import bases
from lightning_envs.integration.compat import callbacks, checkpoints, loaders
from lightning_envs.resilience.checkpoints import FINISHED, CheckpointDirectory, Save, run_folder, saves_in
from lightning_envs.runs import commands
from lightning_envs.session import session

# What the fit was built from, and what may set two trials apart.
_BUILD = ("parameter", "optimizer")
_TRIAL = ("arguments", "seed")
# What may set the folds of a cross-validation apart.
_FOLD = ("digest of the data's indices", "digest of the output folders")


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
            _FOLD[0]: fingerprint.of_data(loaders.passed(trainer), trainer.datamodule),
            _FOLD[1]: fingerprint.of_outputs(callbacks.outputs(trainer)),
        }
        self._name_before_setup = self._name = self._next_name(session().fits_before_setup)
        self.number = 0
        # The record of the save that is loaded.
        self.resumed: dict[str, Any] | None = None
        # By the folder of a fit: its newest save that is not torn.
        self._whole: dict[str, Save | None] = {}
        self._given: tuple[Any, int | None] = None, None

    def note_setup(self) -> None:
        self._name, self.number = self._next_name(session().fits), session().fits.total()

    @property
    def kind(self) -> str:
        """Fits of one kind are told apart only by their order."""
        return f"{self._name_before_setup.rpartition('-')[0]}{[self.description[part] for part in _FOLD]}"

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
                "restarts": self._job.restarts,
                "array": self._job.array,
                "task": self._job.task,
            },
        }

    def note_save(self) -> None:
        """A later attempt may have another default_root_dir."""
        notes = session().identity.notes(self._job)
        if self._folder not in (folders := notes.get(self._run_id).get("folders", [])):
            notes.put(self._run_id, folders=[*folders, self._folder])
        commands.note(notes, self._run_id, self._folder)

    def earlier_start(self) -> Save | None:
        """The save that is likely to be chosen, for what must be settled before the script's `setup`."""
        session().identity.notes(self._job).mark(self._trial_in(self.fields()["job"]))
        return self._own([each for each in self._saves if each.record.get("name_before_setup") == self._name])

    def candidate(self, given: Any, options: dict[str, Any]) -> Save | None:
        """The run's own save, unless `given`, which Lightning was about to load, is ahead of it."""
        own = self._own([each for each in self._saves if each.name == self._name])
        is_given = given is not None and not checkpoints.is_hpc_checkpoint(self._trainer, given)
        self._given = given, checkpoints.global_step_of(self._trainer, given, options) if own and is_given else None
        return None if own is None or self._is_behind(own) else own

    @property
    def can_read_given(self) -> bool:
        return self._given[1] != -1

    def decide(self) -> tuple[CheckpointDirectory, Save | None, bool]:
        """Return where to save, the run's own save if there is one, and whether to load that. Says why."""
        saves = self._saves
        namesakes = [each for each in saves if each.name == self._name]
        if (own := self._own(namesakes)) is not None:
            self._announce(own)
            self.resumed = None if self._is_behind(own) else own.record
            return own.directory, own, not self._is_behind(own)
        self._explain_absence([each for each in saves if self._whole.get(each.directory.folder, each) is not None])
        suffix = f"-{files.digest(self.description, length=8)}" if namesakes else ""
        return CheckpointDirectory(f"{self._folder}/{self._name}{suffix}"), None, False

    def _next_name(self, fits: Counter[str]) -> str:
        """Fits of one kind are told apart by their order, so a skipped fit of another kind shifts nothing."""
        model = self._trainer.lightning_module
        of_model, of_data = fingerprint.numbers(model), fingerprint.numbers(self._trainer.datamodule)
        self.description |= {"hyperparameter": of_model, "data module's hyperparameter": of_data}
        self.description[fingerprint.TEXTS] = fingerprint.texts(self._trainer.datamodule) | fingerprint.texts(model)
        kind = files.digest(self.description["model class"], of_model, of_data, length=8)
        fits[kind] += 1
        return f"{re.sub(r'[^A-Za-z0-9_]', '', type(model).__name__)[:60]}-{kind}-{fits[kind]}"

    @functools.cached_property
    def _saves(self) -> list[Save]:
        """Those of this run that may still be loaded."""
        notes = session().identity.notes(self._job)
        of_other_jobs = [each["folder"] for each in commands.earlier(notes) if each["run"] == self._run_id]
        folders = dict.fromkeys([*notes.get(self._run_id).get("folders", []), *of_other_jobs])
        here = saves_in(self._folder)
        # Roots that differ in more than a timestamp are those of other trials.
        alike = (
            each for each in folders if fingerprint.without_stamps(each) == fingerprint.without_stamps(self._folder)
        )
        elsewhere = [save for folder in alike if folder != self._folder for save in saves_in(folder)]
        # So may be that of a finished fit, unless an unfinished one shared it, or an earlier job of a chain left it.
        roots = {
            _root(each)
            for each in (*here, *elsewhere)
            if each.record["stage"] != FINISHED or each.record.get("job", {}).get("name") != self._job.name
        }
        saves = here + [each for each in elsewhere if _root(each) in roots]
        return [each for each in saves if not self._is_retired(each.record)]

    def _is_retired(self, record: dict[str, Any]) -> bool:
        is_by_chance = "base" in record and record["job"]["name"] != self._job.name
        return bool(record["retired"] or (record.get("exited") and (session().identity.is_doubtful or is_by_chance)))

    def _own(self, namesakes: list[Save]) -> Save | None:
        fitting = [each for each in namesakes if not self._objections(each)]
        # A fit whose saves were all torn has gone on in another folder.
        for save in sorted(fitting, key=lambda each: (len(self._differences(each, *_TRIAL)), -_step(each))):
            if (folder := save.directory.folder) not in self._whole:
                self._whole[folder] = bases.newest_whole(self._trainer, save)
            if self._whole[folder] is not None:
                return self._whole[folder]
        return None

    def _objections(self, save: Save) -> list[str]:
        """Why the save may be another trial's."""
        job = save.record.get("job", {})
        # Learning rates are often scaled with the number of ranks, and shards depend on it.
        parts = list(_BUILD) if save.record["world_size"] == self._trainer.world_size else []
        # If this trial ran in that attempt too, the differences are not just those of a new start.
        if job and session().identity.notes(self._job).is_marked(self._trial_in(job)):
            parts += [*_TRIAL, "default_root_dir"]
        # A script may skip the trials that it has finished.
        is_finished_here = job.get("name") == self._job.name and save.record["stage"] == FINISHED
        if is_finished_here or (self._job.array and job.get("array") and job["task"] != self._job.task):
            parts += _TRIAL
        parts += _FOLD if is_finished_here else ()
        return self._differences(save, *parts) if parts else []

    def _trial_in(self, job: dict[str, Any]) -> list[object]:
        start = job["name"], job["attempt"], job.get("restarts", 0)
        return [self._run_id, *start, *(self.description[part] for part in (*_TRIAL, "default_root_dir"))]

    def _differences(self, save: Save, *parts: str) -> list[str]:
        return fingerprint.differences(save.record.get("fit", {}), self.description, *parts)

    def _is_behind(self, own: Save) -> bool:
        """Not if the script's checkpoint is this job's next, which a kill kept us from adding to: ours is exact."""
        given, step = self._given
        if "base" in own.record and not own.record.get("outdated") and own.record["job"]["name"] == self._job.name:
            scripts = own.record.get("scripts", own.path)
            if posixpath.dirname(bases.absolute(str(given))) == posixpath.dirname(scripts):
                return False
        return step is not None and step > _step(own)

    def _announce(self, save: Save) -> None:
        own, (given, step) = f"this run's checkpoint {save.path} (step {save.record['global_step']})", self._given
        if self._is_behind(save):
            log.info("Resuming from ckpt_path=%s (step %s), which is ahead of %s.", given, step, own)
            log.warning("This resume is not exact: that file has no random states, and no place in the data.")
        elif step is None:
            log.info("Resuming from %s.", own)
        else:
            log.info("Resuming from %s, not from ckpt_path=%s (step %s).", own, given, "unknown" if step < 0 else step)
        if (doubt := session().scheduler()._doubt) and session().identity.named() is None:
            log.warning("%s", doubt)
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
        if (not self._job.attempt or session().scheduler()._doubt) and not self._job.restarts:
            self._mention_unfinished()
        elif self._given[0] is None and not saves:
            log.warning(
                "Job %s was started again, but %s has no checkpoint of this run, so training starts from the "
                "beginning. To survive a kill, set %s. If it had saved: the command line must be the same at every "
                "start, and default_root_dir too, but for a timestamp.",
                self._job.name,
                self._folder,
                settings.SAVE_EVERY,
            )

    def _mention_unfinished(self) -> None:
        others = [
            (each["run"], save)
            for each in commands.earlier(session().identity.notes(self._job))
            if each["run"] != self._run_id and each["task"] == self._job.task
            for save in _readable(f"{each['folder']}/{self._name}")
            if save.record["stage"] != FINISHED and not (save.record["retired"] or save.record.get("exited"))
            if not self._differences(save, "seed", *_BUILD)
        ]
        live = session().scheduler().live_jobs([save.record["job"]["name"] for _, save in others])
        for run, save in [each for each in others if each[1].record["job"]["name"] not in live][:1]:
            log.warning(
                "An earlier run of this command left an unfinished checkpoint at step %d, which is not loaded: %s\n"
                "To go on from it, stop this job, and start it again with %s=%s",
                *(_step(save), save.path, settings.RUN_ID, run),
            )

    def _origin(self, save: Save) -> str:
        if save.record["model"] != self.description["model class"]:
            return f"the model class {save.record['model']}"
        return "another trial" if save.name == self._name else "other numeric hyperparameters"


def _readable(folder: str) -> list[Save]:
    """Another run's folder may be gone, damaged or someone else's."""
    with contextlib.suppress(OSError, LaunchError):
        if (record := (directory := CheckpointDirectory(folder)).latest()) is not None:
            return [Save(directory, record)]
    return []


def _step(save: Save) -> int:
    return int(save.record["global_step"])


def _root(save: Save) -> object:
    return save.record.get("fit", {}).get("default_root_dir")
