"""What `on_train_epoch_start` has set, in this epoch or an earlier one.

Plain values are saved and put back. Only for other effects are the hooks called again, and the checkpoint is then
loaded once more, so that nothing acts twice on the weights, the optimizers or a callback's state.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from lightning_envs.integration.compat import callbacks, loggers, loops
from lightning_envs.integration.resume.script import Script
from lightning_envs.resilience import attributes, model_state
from lightning_envs.resilience.attributes import Path

_HOOK = "on_train_epoch_start"


class EpochStarts:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # By path: the last epoch whose hooks changed it, and whether its value can be put back.
        self._changes: dict[Path, tuple[int, bool]] = {}
        # By epoch: what its hooks began with.
        self._starts: dict[int, dict[str, Any]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        trainer, epoch = self._trainer, self._trainer.current_epoch
        if not any(callbacks.overrides(owner, _HOOK) for owner in callbacks.owners(trainer).values()):
            yield
            return
        script = Script(trainer)
        groups = model_state.group_names(trainer.lightning_module, trainer.optimizers)
        self._starts[epoch] = {"random": script.generators().read(), "groups": groups}
        before, clocks = attributes.marks(script.slots), _clocks()
        del script
        yield
        script = Script(trainer)
        for path, is_writable in attributes.changes(before, attributes.marks(script.slots)).items():
            self._changes[path] = epoch, is_writable and not _is_reading(script, path, clocks)
        needed = {epoch, *(last for last, _ in self._changes.values())}
        self._starts = {each: start for each, start in self._starts.items() if each in needed}

    def state(self, script: Script) -> dict[str, Any]:
        values = attributes.plain_values(script.roots, (path for path, (_, ok) in self._changes.items() if ok))
        others = {path: _shape(script, path) for path in self._changes if path not in values}
        return {"changes": dict(self._changes), "starts": dict(self._starts), "values": values, "others": others}

    @staticmethod
    def epochs_to_repeat(state: dict[str, Any]) -> list[int]:
        return sorted({state["changes"][path][0] for path in state["others"]})

    def repeat(self, state: dict[str, Any], epochs: list[int]) -> list[str]:
        """Call all hooks again for `epochs`, and the module's for this epoch. Return what went wrong."""
        trainer, flaws = self._trainer, []
        self._changes, self._starts = dict(state["changes"]), dict(state["starts"])
        for bar in callbacks.progress_bars(trainer):
            callbacks.call(trainer, bar, _HOOK)
        for epoch in sorted({*epochs, trainer.current_epoch}):
            owners = callbacks.owners(trainer).values() if epoch in epochs else [trainer.lightning_module]
            if (start := self._starts.get(epoch)) is not None:
                Script(trainer).generators().write(start["random"])
                model_state.set_groups(trainer.lightning_module, trainer.optimizers, start["groups"])
            for owner in owners:
                try:
                    with loops.in_epoch(trainer, epoch), loggers.muted(trainer.loggers):
                        callbacks.call(trainer, owner, _HOOK)
                except Exception as error:
                    flaws.append(f"{type(owner).__name__}.{_HOOK} failed when it was called again ({error!r:.100})")
        return flaws

    def put_back(self, state: dict[str, Any]) -> list[str]:
        script = Script(self._trainer)
        lost = [path for path, value in state["values"].items() if not attributes.put(script.roots, path, value)]
        lost += [path for path, shape in state["others"].items() if _shape(script, path) != shape]
        return [f"{_HOOK} set {'.'.join(map(str, path))}, which could not be set again" for path in lost[:3]]


def _clocks() -> tuple[float, float]:
    return time.time(), time.monotonic()


def _is_reading(script: Script, path: Path, since: tuple[float, float]) -> bool:
    """A time that a hook noted means nothing after a restart."""
    value = attributes.get(script.roots, path)
    return isinstance(value, float) and any(start <= value <= end for start, end in zip(since, _clocks(), strict=True))


def _shape(script: Script, path: Path) -> tuple[str, int | None] | None:
    """Enough to tell whether calling the hooks again has rebuilt the value."""
    try:
        value = attributes.get(script.roots, path)
    except LookupError:
        return None
    return type(value).__name__, len(value) if type(value) in (list, dict) else None
