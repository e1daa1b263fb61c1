"""One rank's state between two batches of a fit, beyond Lightning's checkpoint."""

import contextlib
from collections.abc import Iterator
from typing import Any

from lightning_envs.integration.compat import callbacks, checkpoints, loggers, loops, metrics
from lightning_envs.integration.resume.data import Data
from lightning_envs.integration.resume.epoch_starts import EpochStarts
from lightning_envs.integration.resume.script import Script
from lightning_envs.integration.resume.validation import Rewind
from lightning_envs.resilience import attributes, devices, model_state, plain, torch_internals
from lightning_envs.resilience.guard import Guard
from lightning_envs.resilience.randomness import Generators, States

_UNCHECKED = "the save is from before an epoch's first batch, so a sampler's own state could not be checked"
_LOST_GRADIENTS = "a validation was cut short between two accumulated batches, and sharded gradients cannot be saved"
_CUDNN_DROPOUT = "the random state of cuDNN's dropout between an RNN's layers cannot be saved"
_COMM_HOOK = "the state of DDP's communication hook is not saved"


class Recording:
    def __init__(self, trainer: Any, guard: Guard, *, records_data: bool) -> None:
        self._trainer = trainer
        self._guard = guard
        self.data = Data(trainer) if records_data else None
        self.epoch_starts = EpochStarts(trainer)
        self._random_at_start: States = {}
        self._before_validation: tuple[dict[str, Any], Rewind] | None = None
        # By loader: the step up to which a validation that was cut short has logged its batches.
        self.validation_logged: dict[int, int] = {}
        self.is_at_first_batch = True
        # The script's checkpoint that the run's first start loaded.
        self.starting_path: str | None = None
        self._flaws: list[str] = []

    def start(self, earlier: States) -> None:
        """`setup` may split the data at random, so it sees the random states of the run's first start."""
        generators = Generators({}, ())
        generators.write(earlier)
        self._random_at_start = generators.read()

    @property
    def would_lose_gradients(self) -> bool:
        """A strategy that shards them keeps them out of our reach."""
        return checkpoints.is_sharded(self._trainer) and loops.is_accumulating(self._trainer)

    @property
    def would_notice_another_order(self) -> bool:
        """Before a sampler's first index there is nothing to compare with."""
        trainer = self._trainer
        if self.data is None or self.is_at_first_batch or loops.batches_done(trainer):
            return True
        return self.data.is_checked or bool(trainer.num_training_batches <= trainer.accumulate_grad_batches)

    def enter_validation(self) -> contextlib.AbstractContextManager[None]:
        """Surround the validation with the result."""
        script = Script(self._trainer)
        self._before_validation = self._moment(script), Rewind(self._trainer, script)
        return loops.around_opening_hooks(self._trainer, self._before_validation[1].swaps.watching)

    def leave_validation(self) -> None:
        self._before_validation, self.validation_logged = None, {}

    def rewind_validation(self) -> None:
        if self._before_validation is not None:
            self._flaws = self._before_validation[1].undo(self._guard)
        for loader, step in loops.validation_batches_logged(self._trainer).items():
            self.validation_logged[loader] = max(step, self.validation_logged.get(loader, 0))

    def muting_repeats(self, loader: int) -> contextlib.AbstractContextManager[None]:
        """Surround a validation batch."""
        if self.validation_logged and (
            loops.validation_batches_logged(self._trainer).get(loader, 0) < self.validation_logged.get(loader, 0)
        ):
            return loggers.muted(self._trainer.loggers)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def keeping_random_states(self) -> Iterator[None]:
        generators = Script(self._trainer).generators()
        states = generators.read()
        try:
            yield
        finally:
            generators.write(states)

    def state(self, *, is_finished: bool) -> dict[str, Any]:
        """All ranks call this."""
        trainer, module, script = self._trainer, self._trainer.lightning_module, Script(self._trainer)
        lists: list[attributes.Path] = [
            ("module", name) for name, value in vars(module).items() if type(value) is list and value
        ]
        pruned = model_state.pruned(module)
        moment = self._moment(script) if self._before_validation is None else self._before_validation[0]
        state = {
            **moment,
            "start": self._random_at_start,
            "starting_path": self.starting_path,
            "marks": self.marks(),
            "model_checkpoints": callbacks.model_checkpoint_states(trainer),
            "groups": model_state.group_names(module, trainer.optimizers),
            "rates": [group.get("lr") for group in model_state.groups_of(trainer.optimizers)],
            "buffers": model_state.own_buffers(module, drift=moment["shares_buffers"] is False),
            "on_device": devices.paths_on(trainer.strategy.root_device, script.slots),
            "epoch_starts": self.epoch_starts.state(script),
            "lists": {**dict.fromkeys(lists), **plain.values(script.roots, lists)},
            # Rank 0's serves all, as its weights do.
            "pruned": dict(pruned) if trainer.is_global_zero else dict.fromkeys(pruned),
        }
        data, state["data"], flaws = state["data"], None, list(self._flaws)
        if not is_finished:
            state["gathered"], state["validation_logged"] = metrics.gathered(trainer), self.validation_logged
            state["buckets"], state["gradients"] = self._bucket_order(flaws), self._gradients()
            state["data"] = self.data and {**data, **self.data.state()}
            flaws += [_UNCHECKED] * (not self.would_notice_another_order)
            flaws += [_LOST_GRADIENTS] * self.would_lose_gradients
            flaws += [_CUDNN_DROPOUT] * model_state.has_cudnn_dropout(module)
            flaws += [_COMM_HOOK] * torch_internals.has_comm_hook_state(trainer.strategy.model)
        return {**state, "flaws": flaws}

    def marks(self) -> dict[str, int]:
        """DDP gives all ranks the buffers of rank 0."""
        if checkpoints.is_sharded(trainer := self._trainer):
            return {}
        return model_state.marks(trainer.lightning_module, with_buffers=trainer.is_global_zero)

    def _moment(self, script: Script) -> dict[str, Any]:
        """The part that a validation changes."""
        return {
            "random": script.generators().read(),
            "progress": loops.progress(self._trainer),
            "latest": metrics.latest(self._trainer),
            "torchmetrics": model_state.metric_states(script.slots),
            "shares_buffers": model_state.will_share_buffers(self._trainer.strategy.model),
            "modes": model_state.modes(self._trainer.lightning_module),
            "data": self.data.before_validation() if self.data else None,
        }

    def _bucket_order(self, flaws: list[str]) -> list[str] | None:
        """The sum of two ranks' gradients does not depend on it."""
        if self._trainer.world_size < 3:
            return None
        if getattr(self._trainer.strategy.model, "static_graph", False):
            flaws.append("with static_graph=True, DDP rounds its first sums differently")
            return None
        try:
            return torch_internals.bucket_order(self._trainer.strategy.model)
        except AttributeError as error:
            flaws.append(f"DDP may round its first sum differently on this torch ({error})")
            return None

    def _gradients(self) -> dict[str, Any] | None:
        """None where they are rank 0's."""
        trainer, module = self._trainer, self._trainer.lightning_module
        if checkpoints.is_sharded(trainer) or (module.automatic_optimization and not loops.is_accumulating(trainer)):
            return {}
        gradients = model_state.gradients(module)
        are_alike = self._guard.by_rank_zero("the gradients", plain.checksum(gradients), lambda c: len({*c}) == 1)
        return None if are_alike and not trainer.is_global_zero else gradients
