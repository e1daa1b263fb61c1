"""The script's `on_load_checkpoint` hooks, during the load of a save of ours.

They get the checkpoint as the script's save hooks left it. But they may have been written for fine-tuning, and drop the
optimizers' state, so training goes on from what was there before any hook.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from lightning_envs.integration.compat import callbacks, checkpoints
from lightning_envs.integration.save_hooks import ENTRIES, MARK, WEIGHTS, training_entries
from lightning_envs.resilience import difference, model_state, plain
from lightning_envs.resilience.guard import Guard


class Load:
    """All ranks make one."""

    def __init__(self, trainer: Any, guard: Guard) -> None:
        self._trainer = trainer
        self._guard = guard
        self._weights: dict[str, Any] = {}
        self._entries: dict[str, Any] = {}
        self.flaws: list[str] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surround Lightning's load."""
        trainer, module = self._trainer, self._trainer.lightning_module

        def read(checkpoint: dict[str, Any]) -> dict[str, Any]:
            if WEIGHTS in checkpoint:
                self._weights = checkpoint.pop(WEIGHTS)
                stack.enter_context(checkpoints.leniently(module, True))
            self._entries = {k: difference.copied(checkpoint[k]) for k in training_entries(trainer) if k in checkpoint}
            self._entries |= checkpoint.pop(ENTRIES, {})
            checkpoint[MARK] = True
            return checkpoint

        with (
            contextlib.ExitStack() as stack,
            checkpoints.changing_loads(trainer, read),
            checkpoints.around_callbacks_load_hooks(trainer, self._give_callbacks_weights, self._put_entries_back),
        ):
            yield
        for name, tensor in model_state.tensors(module).items():
            if name in self._weights:
                plain.fill(tensor, self._weights[name])
        self._weights, self._entries = {}, {}

    def _give_callbacks_weights(self, checkpoint: dict[str, Any]) -> None:
        if "state_dict" in self._entries:
            checkpoint["state_dict"] = self._entries["state_dict"]

    def _put_entries_back(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.pop(MARK, None)
        for key in training_entries(self._trainer):
            left = checkpoint.get(key)
            if key == "callbacks":
                checkpoint[key] = self._callbacks_states(left or {})
                continue
            whole = difference.overlaid(left, self._entries.get(key, left))
            # The originals are rank 0's. If its hooks have given it those, the others' may have given each its own.
            is_changed = self._trainer.is_global_zero and not difference.is_same(left, whole)
            if not self._trainer.strategy.reduce_boolean_decision(is_changed, all=False):
                continue
            if self._guard.by_rank_zero("the loaded state", plain.checksum(left), lambda each: len({*each}) == 1):
                checkpoint[key] = whole
            else:
                self.flaws.append(f"the script's hooks change the checkpoint's {key}, and not alike on all ranks")

    def _callbacks_states(self, left: dict[str, Any]) -> dict[str, Any]:
        """A callback of the script's may count on what the hooks have made of its state."""
        stock = {e.state_key for e in self._trainer.callbacks if not callbacks.is_the_scripts(e, "load_state_dict")}
        originals = self._entries.get("callbacks") or {}
        return {**left, **{key: each for key, each in originals.items() if key in stock or not left.get(key)}}
