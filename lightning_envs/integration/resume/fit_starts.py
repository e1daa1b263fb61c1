"""Hooks that keep what a load gives them, and put it to use in `on_fit_start`.

Lightning loads before that hook. We load after it, since the optimizers must be compared first.
"""

from typing import Any

from lightning_envs.integration import load_hooks, save_hooks
from lightning_envs.integration.compat import callbacks, checkpoints, loggers
from lightning_envs.resilience.guard import Guard

_HOOK = "on_fit_start"


class FitStarts:
    """All ranks call its methods."""

    def __init__(self, trainer: Any, guard: Guard) -> None:
        self._trainer = trainer
        self._guard = guard
        module = trainer.lightning_module
        self._owners = [
            each
            for each in (*trainer.callbacks, module)
            if callbacks.is_the_scripts(each, _HOOK)
            and (
                callbacks.is_the_scripts(each, "on_load_checkpoint")
                or (each is not module and callbacks.is_the_scripts(each, "load_state_dict"))
            )
        ]

    def unused(self, loaded: dict[str, dict[str, int]]) -> list[str]:
        """The entries whose tensors a save would not hold again, though they were loaded."""
        if not self._guard.by_rank_zero("the hooks that load", bool(self._owners), any):
            return []
        trainer, now = self._trainer, {}
        try:
            with save_hooks.saving(trainer, warns_of_exports=False):
                now = load_hooks.marks_of(checkpoints.made(trainer))
        except RuntimeError as error:
            # A hook may count on a training that has not begun yet.
            if save_hooks.FAILED not in str(error):
                raise
        others = {each.state_key for each in trainer.callbacks} - {key for _, key in self._keys()}
        lost = [key for key in now.keys() - others if not loaded.get(key, {}).items() <= now[key].items()]
        trainer.strategy.barrier()
        return list(self._guard.by_rank_zero("the loaded state", sorted(lost), lambda each: each[0]))

    def repeat(self, unused: list[str]) -> None:
        """An entry that is no callback's may be any hook's."""
        is_anyones = not set(unused) <= {key for _, key in self._keys()}
        with loggers.muted(self._trainer.loggers):
            for owner, key in self._keys():
                if key in unused or (is_anyones and callbacks.is_the_scripts(owner, "on_load_checkpoint")):
                    callbacks.call(self._trainer, owner, _HOOK)

    def _keys(self) -> list[tuple[Any, str | None]]:
        return [(each, getattr(each, "state_key", None)) for each in self._owners]
