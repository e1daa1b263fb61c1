"""The script's `on_load_checkpoint` hooks, during the load of a save of ours.

They get the checkpoint as the script's save hooks left it. But they may have been written for fine-tuning, and drop the
optimizers' state, so training goes on from what was there before any hook.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from lightning_envs.integration.compat import checkpoints
from lightning_envs.integration.save_hooks import ENTRIES, MARK, WEIGHTS, training_entries
from lightning_envs.resilience import difference, model_state, plain


class Load:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._weights: dict[str, Any] = {}
        self._entries: dict[str, Any] = {}
        self.flaws: list[str] = []
        # Enough to tell whether the callbacks and hooks have their tensors again.
        self.marks: dict[str, dict[str, int]] = {}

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
            self.marks = marks_of(checkpoint)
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
        """The originals are rank 0's. If its hooks have given it those, the others' may have given each its own."""
        checkpoint.pop(MARK, None)
        for key in training_entries(self._trainer):
            original = self._entries.get(key)
            if original is None and key in self._entries:
                self.flaws.append(f"the checkpoint's {key} cannot be pickled, and on_save_checkpoint leaves that out")
            is_changed = original is not None and not difference.is_same(checkpoint.get(key), original)
            if self._trainer.strategy.reduce_boolean_decision(is_changed and self._trainer.is_global_zero, all=False):
                checkpoint[key] = difference.overlaid(checkpoint.get(key), original)


def marks_of(checkpoint: dict[str, Any]) -> dict[str, dict[str, int]]:
    """By callback, or by the key that a hook has added."""
    lightnings = "state_dict", "loops", "callbacks", "lr_schedulers", "optimizer_states"
    added = {key: each for key, each in checkpoint.items() if key not in lightnings and not str(key).startswith(MARK)}
    return {key: difference.marks(each) for key, each in {**added, **(checkpoint.get("callbacks") or {})}.items()}
