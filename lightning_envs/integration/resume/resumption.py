"""Go on from a save of ours. Lightning has loaded its checkpoint; the methods come in the order of its fit."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch

from lightning_envs.core.log import log
from lightning_envs.integration import bases
from lightning_envs.integration.compat import approximate, callbacks, checkpoints, loaders, loops, metrics
from lightning_envs.integration.resume.data import Data
from lightning_envs.integration.resume.early_hooks import EarlyHooks
from lightning_envs.integration.resume.epoch_starts import HOOK
from lightning_envs.integration.resume.recording import Recording
from lightning_envs.integration.resume.script import Script
from lightning_envs.resilience import devices, model_state, torch_internals
from lightning_envs.resilience.checkpoints import FINISHED, VALIDATION, Save
from lightning_envs.resilience.guard import Guard


def resumption_of(trainer: Any, guard: Guard, recording: Recording, save: Save) -> "Resumption":
    """All ranks call this. A new rank takes an earlier one's state, but for its random numbers."""
    state = save.part(f"rank-{trainer.global_rank % save.record['world_size']}", trainer.strategy.root_device)
    is_finished = save.record["stage"] == FINISHED
    is_whole = state is not None and (is_finished or (state["data"] is not None and recording.data is not None))
    if not guard.by_rank_zero("the ranks' saved states", is_whole, all):
        if state is not None:
            model_state.set_groups(trainer.lightning_module, trainer.optimizers, state["groups"])
        return Resumption(trainer, guard, save)
    return (_Finished if is_finished else _MidEpoch)(trainer, guard, save, recording, state)


class Resumption:
    """From Lightning's checkpoint alone: at the right step, but not with the same samples or random numbers."""

    def __init__(self, trainer: Any, guard: Guard, save: Save) -> None:
        self._trainer = trainer
        self._guard = guard
        self._save = save
        self._flaws: list[str] = []
        self._finish: Callable[[], bool] | None = None
        self._flaws_of_the_load: list[str] = []

    def restore_modules(self, restore: Callable[[], None], early_hooks: EarlyHooks) -> None:
        has_optimizers = bool(self._trainer.optimizers)
        model_state.make_buffers_writable(self._trainer.lightning_module)
        with (
            model_state.keeping_parameters(self._trainer.lightning_module) if has_optimizers else nullcontext(),
            bases.loading(self._trainer, self._guard, self._save) as load,
            early_hooks.watching_the_load(self._flaws_of_the_load),
        ):
            restore()
        self._flaws_of_the_load += load.flaws
        self._flaws += self._flaws_of_the_load

    def restore_optimizers(self, restore: Callable[[], None]) -> None:
        restore()

    def fetcher_is_made(self, fetcher: Any) -> None:
        trainer, record = self._trainer, self._save.record
        if self._finish is not None:
            return
        trainer.callback_metrics.update({name: torch.tensor(each) for name, each in record["loop"]["metrics"].items()})
        if record["stage"] == FINISHED:
            trainer.should_stop = record["loop"]["should_stop"]
            return
        is_same_size = record["world_size"] == trainer.world_size
        state = self._save.part(f"data-{trainer.global_rank}") if is_same_size else None
        in_validation = record["stage"] == VALIDATION
        self._finish = approximate.resume_mid_epoch(
            trainer, fetcher, state, record["loop"], in_validation=in_validation
        )
        cause = "release 0.1 wrote the checkpoint" if record["format"] == 1 else "the data could not be recorded"
        self._flaws.append(f"{cause}, so random states are lost and only stateful loaders keep their place")

    def before_loop(self) -> None:
        # The script may have had them built early, to count the steps.
        self._finish = None
        loaders.forget(self._trainer, loaders.TRAINING)

    def starts_epoch(self) -> bool:
        """Tell whether Lightning is to start the epoch, which it does not if that is under way."""
        return True

    def before_batch(self) -> bool:
        """Tell whether to run the batch. A fit that stopped in validation goes back there first."""
        runs_batch = self._finish is None or self._finish()
        self._say_flaws()
        return runs_batch

    def after_loop(self) -> None:
        """Called in place of `before_batch` if no batch was left."""

    def _say_flaws(self) -> None:
        flaws = self._guard.by_rank_zero("the resume", self._flaws, lambda lists: sorted(set().union(*lists)))
        if flaws and self._trainer.is_global_zero:
            log.warning("This resume is not exact: %s.", "; ".join(flaws[:5]))


class _Exact(Resumption):
    def __init__(self, trainer: Any, guard: Guard, save: Save, recording: Recording, state: dict[str, Any]) -> None:
        super().__init__(trainer, guard, save)
        self._recording = recording
        self._state = state
        self._module = trainer.lightning_module
        self._flaws = list(state["flaws"])
        self._lacks_optimizers = False
        recording.starting_path = state.get("starting_path")

    def restore_modules(self, restore: Callable[[], None], early_hooks: EarlyHooks) -> None:
        """Layers that a hook added or pruned are not there yet."""
        is_reshaped = bool(self._state["epoch_starts"]["others"] or self._state["pruned"])
        with checkpoints.leniently(self._module, is_reshaped), self._returning_tensors():
            super().restore_modules(restore, early_hooks)

    def _returning_tensors(self) -> AbstractContextManager[None]:
        if not (paths := self._state.get("on_device")):
            return nullcontext()
        script = Script(self._trainer)
        return devices.returning_to(self._trainer.strategy.root_device, script.roots, script.slots, paths)

    def restore_optimizers(self, restore: Callable[[], None]) -> None:
        """Groups that a hook added are not there yet, and the hook may be about to add them again."""
        groups = model_state.group_names(self._module, self._trainer.optimizers)
        self._lacks_optimizers = not self._lacks_optimizers and groups != self._state["groups"]
        if not self._lacks_optimizers:
            restore()

    def fetcher_is_made(self, fetcher: Any) -> None:
        pass

    def _repeat_hooks(self, *, in_an_epoch: bool) -> bool:
        """Tell whether any ran. A hook may hold a collective, so all ranks call the same ones."""
        starts, state = self._recording.epoch_starts, self._state["epoch_starts"]
        own = starts.calls_to_repeat(state)
        if in_an_epoch:
            own += [(self._trainer.current_epoch, "module")] * callbacks.overrides(self._module, HOOK)
            for bar in callbacks.progress_bars(self._trainer):
                callbacks.call(self._trainer, bar, HOOK)
        calls = self._guard.by_rank_zero("the hooks to repeat", own, lambda each: list({*map(tuple, chain(*each))}))
        self._flaws += starts.repeat(state, set(map(tuple, calls)))
        return bool(calls)

    def _restore(self, *, hooks_ran: bool) -> None:
        """Undo what hooks did a second time, and put back what the checkpoint lacks."""
        trainer, state = self._trainer, self._state
        owners = callbacks.owners(trainer).values()
        hooks_ran = hooks_ran or any(callbacks.overrides(each, "on_train_start") for each in owners)
        pruned = state["pruned"] and self._save.part("rank-0", trainer.strategy.root_device)["pruned"]
        if pruned:
            model_state.set_pruned(self._module, pruned)
            callbacks.rewind_pruned_layers(trainer)
        if self._guard.by_rank_zero("the second load", hooks_ran or self._lacks_optimizers, any):
            model_state.set_groups(self._module, trainer.optimizers, state["groups"])
            with (
                checkpoints.leniently(self._module, bool(pruned)),
                model_state.keeping_parameters(self._module),
                self._returning_tensors(),
                bases.loading(trainer, self._guard, self._save),
            ):
                checkpoints.restore_again(trainer, self._save.path)
        if "base" in self._save.record or self._recording.starting_path is not None:
            checkpoints.set_starting_path(trainer, self._recording.starting_path)
        model_state.set_pruned(self._module, pruned)
        self._flaws += self._recording.epoch_starts.put_back(state["epoch_starts"])
        script = Script(trainer)
        for path, items in state["lists"].items():
            if type(own := vars(self._module).get(path[1])) is list and not own:
                own.extend(items or ())
                self._flaws += [f"the list {path[1]} is too large to save, or holds other objects"] * (items is None)
        # A scheduler may have stepped since the script saved, and a sharded strategy loads the optimizers itself.
        if self._save.record.get("base_stamps") is not None:
            for group, rate in zip(model_state.groups_of(trainer.optimizers), state["rates"], strict=False):
                group["lr"] = rate
        model_state.set_modes(self._module, state["modes"])
        model_state.set_buffers(self._module, state["buffers"])
        model_state.set_metric_states(script.roots, state["torchmetrics"])
        callbacks.set_model_checkpoint_states(trainer, state["model_checkpoints"])
        metrics.set_latest(trainer, state["latest"])

    def _check_weights(self) -> None:
        saved = self._state.get("marks", {})
        if name := next((name for name, mark in self._recording.marks().items() if saved.get(name, mark) != mark), ""):
            self._flaws.append(f"{name} has other values than at the save (the script leaves it out, or converts it)")

    def _restore_random_states(self) -> None:
        if self._trainer.global_rank < self._save.record["world_size"]:
            Script(self._trainer).generators().write(self._state["random"])


class _Finished(_Exact):
    """The script may ask for more epochs now, or go on to another stage."""

    def before_loop(self) -> None:
        self._restore(hooks_ran=self._repeat_hooks(in_an_epoch=False))
        self._flaws = list(self._flaws_of_the_load)
        self._check_weights()
        self._trainer.should_stop = self._state["progress"]["should_stop"]
        self._restore_random_states()

    def after_loop(self) -> None:
        self._say_flaws()
        self._restore_random_states()


class _MidEpoch(_Exact):
    def __init__(self, trainer: Any, guard: Guard, save: Save, recording: Recording, state: dict[str, Any]) -> None:
        super().__init__(trainer, guard, save, recording, state)
        self._data: Data = recording.data or Data(trainer)
        self._data.hold()
        self._is_resized = save.record["world_size"] != trainer.world_size
        self._validates_first = save.record["stage"] == VALIDATION

    def before_loop(self) -> None:
        trainer, state = self._trainer, self._state
        self._data.rebuild(state["data"])
        loops.enter_mid_epoch(trainer, state["progress"], validates_first=self._validates_first)
        if self._is_resized:
            self._flaws.append(
                f"the number of ranks is {trainer.world_size}, and was {self._save.record['world_size']}"
            )
            return
        self._data.resume_early(state["data"])
        model = trainer.strategy.model
        if state["buckets"] and sorted(state["buckets"]) == sorted(torch_internals.reduced_parameters(model)):
            torch_internals.arrange_buckets(model, state["buckets"])

    def starts_epoch(self) -> bool:
        return False

    def before_batch(self) -> bool:
        trainer, state = self._trainer, self._state
        loaders.set_sampler_epoch(trainer)
        self._restore(hooks_ran=self._repeat_hooks(in_an_epoch=True))
        loops.set_progress(trainer, state["progress"])
        if not self._is_resized:
            model_state.set_will_share_buffers(trainer.strategy.model, state["shares_buffers"])
            self._check_weights()
        metrics.set_gathered(trainer, state["gathered"])
        self._recording.validation_logged = state["validation_logged"]
        gradients = self._save.part("rank-0")["gradients"] if state["gradients"] is None else state["gradients"]
        if gradients:
            model_state.set_gradients(self._module, gradients)
        if self._is_resized:
            self._flaws += self._data.resume_resized(state["data"], self._data_of_all_ranks)
        else:
            self._flaws += self._data.resume(state["data"])
        super().before_batch()
        self._restore_random_states()
        return not self._validates_first

    def after_loop(self) -> None:
        loops.leave_restart(self._trainer)

    def _data_of_all_ranks(self) -> list[dict[str, Any]]:
        cpu = torch.device("cpu")
        return [self._save.part(f"rank-{rank}", cpu)["data"] for rank in range(self._save.record["world_size"])]
