"""The loaders of one fit: how they were built, where each is, and how they get there again."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

from lightning_envs.integration.compat import loaders, loops
from lightning_envs.integration.compat.loaders import TRAINING, VALIDATION
from lightning_envs.resilience import attributes, dealing
from lightning_envs.resilience.loader_recorders import IndexRecorder, recorder_for
from lightning_envs.resilience.randomness import Generators
from lightning_envs.resilience.recorder import Recorder, is_stateful


class Data:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._recorders: dict[str, list[Recorder]] = {TRAINING: [], VALIDATION: []}
        # By stage: what its loaders were last built from, and the attributes of their source before the first build.
        self._builds: dict[str, dict[str, Any]] = {}
        self._first_sources: dict[str, dict[attributes.Path, Any]] = {}
        self._is_held = False
        self._iterators: dict[int, Iterator[Any]] = {}
        # By loader: this epoch's samples that were trained on with another number of ranks.
        self._used_before: list[bytes] = []

    def hold(self) -> None:
        """Until a resume has found their place, Lightning gets nothing from the training loaders."""
        self._is_held = True

    @contextlib.contextmanager
    def building(self, stage: str) -> Iterator[None]:
        if not loaders.will_build(self._trainer, stage):
            yield
            return
        build = {"epoch": self._trainer.current_epoch, "random": self._generators(stage).read()}
        build["source"] = self._changed_source(stage)
        yield
        if loaders.combined(self._trainer, stage) is not None:
            self._builds[stage] = build

    def attach(self, stage: str) -> None:
        """Call this before Lightning iterates over the stage's loaders."""
        earlier = dict(enumerate(self._recorders[stage]))
        self._recorders[stage] = recorders = [
            earlier[n] if n in earlier and earlier[n].loader is loader else recorder_for(loader)
            for n, loader in enumerate(loaders.flattened(self._trainer, stage))
        ]
        for recorder in recorders:
            recorder.is_held = self._is_held and stage == TRAINING
        if (combined := loaders.combined(self._trainer, stage)) is not None:
            loaders.stand_in(combined, recorders)

    def detach(self) -> None:
        for stage in self._recorders:
            if (combined := loaders.combined(self._trainer, stage)) is not None:
                loaders.stand_in(combined, None)

    def before_epochs_hooks(self) -> None:
        self._used_before = []
        self.attach(TRAINING)
        for recorder in self._recorders[TRAINING]:
            if recorder.current is not None:
                recorder.current.mark_early()

    @property
    def is_checked(self) -> bool:
        return all(recorder.is_checked for recorder in self._recorders[TRAINING])

    def before_validation(self) -> dict[str, Any]:
        """The part of the state that a validation changes."""
        return {
            "builds": dict(self._builds),
            "sources": {stage: self._changed_source(stage) for stage in self._builds},
            "of_validation": [each.state() if each.outlasts_a_pass else None for each in self._recorders[VALIDATION]],
        }

    def state(self) -> dict[str, Any]:
        passes = [recorder.state() for recorder in self._recorders[TRAINING]]
        has_own = any(each and each["own"] is not None for each in passes)
        return {
            "passes": passes,
            "orders": loaders.drawn_orders(self._trainer) if has_own else [],
            "fetcher": loaders.fetcher_state(self._trainer),
            "length": self._trainer.num_training_batches,
            "used_before": self._used_before,
        }

    def rebuild(self, state: dict[str, Any]) -> None:
        trainer = self._trainer
        for stage in (TRAINING, VALIDATION):
            # The script may have had them built and begun, to count the steps.
            self._changed_source(stage)
            loaders.forget(trainer, stage)
            if (build := state["builds"].get(stage)) is not None:
                self._put_in_source(stage, build["source"])
                self._generators(stage).write(build["random"])
            if build is not None or stage == TRAINING:
                with loops.in_epoch(trainer, build["epoch"] if build else trainer.current_epoch):
                    loaders.build(trainer, stage)
                self.attach(stage)
        for stage, values in state["sources"].items():
            self._put_in_source(stage, values)

    def resume_early(self, state: dict[str, Any]) -> None:
        """Do what was done before the epoch's hooks, which may change a dataset or a sampler."""
        for recorder, saved in zip(self._recorders[VALIDATION], state["of_validation"], strict=False):
            if saved is not None and saved["kind"] == type(recorder).__name__:
                recorder.reopen(saved)
                recorder.seek()
                recorder.release()
        self._resume(state, early=True)

    def resume(self, state: dict[str, Any]) -> list[str]:
        """Return why the loaders are not exactly where they were."""
        self._resume(state, early=False)
        recorders, flaws = self._recorders[TRAINING], []
        self._let_go(state)
        for n, recorder in enumerate(recorders):
            if n in self._iterators:
                recorder.seek()
                recorder.release()
            elif not state["fetcher"]["done"]:
                flaws.append("a loader's place was not recorded, so it begins its epoch's order again")
                self._iterators[n] = iter(recorder)
        iterators = [self._iterators.pop(n, iter(())) for n in range(len(recorders))]
        loaders.set_fetcher(self._trainer, iterators, state["fetcher"])
        self._used_before = state["used_before"]
        return flaws + [flaw for each in (*recorders, *self._recorders[VALIDATION]) for flaw in each.flaws]

    def resume_resized(self, state: dict[str, Any], of_ranks: Callable[[], list[dict[str, Any]]]) -> list[str]:
        """Go on with the samples that the earlier ranks had not reached. Rank 0 calls `of_ranks` for their states."""
        trainer, recorders, length = self._trainer, self._recorders[TRAINING], self._trainer.num_training_batches
        self._let_go(state)
        passes = self._matching_passes(state)
        done = loops.batches_done(trainer)
        if math.isfinite(length + state["length"]):
            done = length * done // state["length"]
        fetcher = {"fetched": done, "done": state["fetcher"]["done"], "ahead": [], "index": done, "consumed": []}
        if fetcher["done"]:
            loaders.set_fetcher(trainer, [iter(()) for _ in recorders], fetcher)
            loops.set_batches_done(trainer, done)
            return []
        used = trainer.strategy.broadcast(_used_samples(of_ranks()) if trainer.is_global_zero else None)
        dealt = [
            dealing.rest_of_epoch(recorder, passes[n], used[n], trainer.world_size)
            if n in passes and isinstance(recorder, IndexRecorder) and math.isfinite(length)
            else None
            for n, recorder in enumerate(recorders)
        ]
        if any(each is None for each in dealt):
            return self._restart_epoch(passes, done)
        choose = min if loaders.ends_with_shortest(trainer) else max
        if length == choose(len(each.loader) for each in recorders):
            done = max(0, length - choose(len(each or ()) for each in dealt))
        pairs = zip(recorders, dealt, strict=True)
        iterators = [each.open_with(indices or []) for each, indices in pairs if isinstance(each, IndexRecorder)]
        loaders.set_fetcher(trainer, iterators, {**fetcher, "fetched": done, "index": done})
        loops.set_batches_done(trainer, done)
        self._used_before = used if trainer.is_global_zero else []
        return []

    def _restart_epoch(self, passes: dict[int, dict[str, Any]], done: int) -> list[str]:
        """A loader with a state of its own may know how to go on with other ranks. torchdata's state is one rank's."""
        recorders = self._recorders[TRAINING]
        own = [each["own"] for each in passes.values() if each["kind"] == Recorder.__name__ and each["own"] is not None]
        knows_how = len(own) == len(recorders)
        for recorder, state in zip(recorders, own if knows_how else (), strict=False):
            recorder.loader.load_state_dict(state)
        loaders.restart_fetcher(self._trainer, done * knows_how)
        loops.set_batches_done(self._trainer, done * knows_how)
        return [] if knows_how else ["the epoch's data begins again, so that no sample is lost"]

    def _resume(self, state: dict[str, Any], *, early: bool) -> None:
        for n, saved in self._matching_passes(state).items():
            recorder = self._recorders[TRAINING][n]
            # A replay at the epoch's end would take long, and be for nothing.
            is_over = state["fetcher"]["done"] and not (
                recorder.outlasts_a_pass or isinstance(recorder, IndexRecorder) or is_stateful(recorder.loader)
            )
            if not is_over and early == (saved["drawn_early"] is not None or saved["reuses_workers"]):
                if saved["own"] is not None:
                    loaders.set_sampler_epoch(self._trainer)
                unpin = loaders.pin_orders(self._trainer, state["orders"] if saved["own"] is not None else [])
                self._iterators[n] = recorder.reopen(saved)
                if saved["drawn_early"] is not None:
                    recorder.seek(saved["drawn_early"])
                unpin()

    def _let_go(self, state: dict[str, Any]) -> None:
        self._is_held = False
        self.attach(TRAINING)
        if VALIDATION not in state["builds"]:
            # It was first built for its first validation, perhaps with random numbers.
            loaders.forget(self._trainer, VALIDATION)
            self._builds.pop(VALIDATION, None)

    def _matching_passes(self, state: dict[str, Any]) -> dict[int, dict[str, Any]]:
        pairs = enumerate(zip(self._recorders[TRAINING], state["passes"], strict=False))
        return {n: saved for n, (recorder, saved) in pairs if saved and saved["kind"] == type(recorder).__name__}

    def _generators(self, stage: str) -> Generators:
        return Generators.within(source=loaders.source(self._trainer, stage))

    def _changed_source(self, stage: str) -> dict[attributes.Path, Any]:
        """Loaders that are built again may depend on an attribute that the script has changed, such as a size."""
        if not self._trainer.reload_dataloaders_every_n_epochs:
            return {}
        roots = self._source(stage)
        now = {
            path: value
            for path, value, _ in attributes.walk(roots, shallow=roots)
            if type(value) in (int, float, str, bool) and path[1] not in ("_current_fx_name", "training")
        }
        first = self._first_sources.setdefault(stage, now)
        return {path: value for path, value in now.items() if first.get(path) != value}

    def _put_in_source(self, stage: str, values: dict[attributes.Path, Any]) -> None:
        for path, value in values.items():
            attributes.put(self._source(stage), path, value)

    def _source(self, stage: str) -> attributes.Roots:
        source = loaders.source(self._trainer, stage)
        return {"source": source, "hparams": getattr(source, "hparams", None)}


def _used_samples(of_ranks: list[dict[str, Any]]) -> list[bytes]:
    used = [b""] * len(of_ranks[0]["passes"])
    for state in of_ranks:
        for n, saved in enumerate(state["passes"]):
            used[n] += (saved["samples"] if saved else b"") + b"".join(state["used_before"][n : n + 1])
    return used
