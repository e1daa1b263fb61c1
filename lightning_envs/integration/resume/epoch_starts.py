"""What `on_train_epoch_start` has set, in this epoch or an earlier one.

Plain values are saved and put back. Only for another effect is a callback's hook called again, and the checkpoint is
then loaded once more, so that nothing acts twice on the weights, the optimizers or a callback's state.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from lightning_envs.integration.compat import callbacks, loggers, loops
from lightning_envs.integration.resume.script import Script
from lightning_envs.resilience import attributes, model_state, plain
from lightning_envs.resilience.attributes import Path
from lightning_envs.resilience.recorder import is_stateful

HOOK = "on_train_epoch_start"
# One call of the hook: the epoch, and the name of the callback or the module.
Call = tuple[int, str]


class Change(NamedTuple):
    call: Call
    # Its value may be put back.
    is_writable: bool
    # The object stayed the same, and others may refer to it.
    is_in_place: bool


class EpochStarts:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        # The last change of each path, and what the calls that made those began with.
        self._changes: dict[Path, Change] = {}
        self._starts: dict[Call, dict[str, Any]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with callbacks.around_each(self._trainer, HOOK, self._watching_one):
            yield
        needed = {(self._trainer.current_epoch, "module"), *(change.call for change in self._changes.values())}
        self._starts = {call: start for call, start in self._starts.items() if call in needed}

    @contextlib.contextmanager
    def _watching_one(self, owner: Any) -> Iterator[None]:
        trainer = self._trainer
        name = next((name for name, each in callbacks.owners(trainer).items() if each is owner), None)
        if name is None or not callbacks.overrides(owner, HOOK):
            yield
            return
        call, script = (trainer.current_epoch, name), Script(trainer)
        groups = model_state.group_names(trainer.lightning_module, trainer.optimizers)
        self._starts[call] = {"random": script.generators().read(), "groups": groups}
        before, clocks = {slot.path: plain.mark(slot.value) for slot in script.slots}, _clocks()
        # It would keep alive what the hook frees.
        del script
        yield
        changed: set[Path] = set()
        for path, value, is_writable in Script(trainer).slots:
            if (mark := plain.mark(value)) != before.get(path) and not _is_within(path, changed):
                changed.add(path)
                is_in_place = mark[0] != 0 and mark[0] == before.get(path, (0,))[0]
                self._changes[path] = Change(call, is_writable and not _is_reading(value, clocks), is_in_place)

    def state(self, script: Script) -> dict[str, Any]:
        values = plain.values(script.roots, (path for path, change in self._changes.items() if change.is_writable))
        holders = {path: _stateful_holder(script, path) for path in self._changes if path not in values}
        others = {path for path, holder in holders.items() if holder is None}
        # What a hook made, such as a meter or a copy of the model, holds values that calling it again would not give.
        saved = {id(each) for each in self._trainer.lightning_module.parameters()}
        parts = {
            str(n): (path, value.detach() if isinstance(value, torch.nn.Parameter) else value)
            for n, (path, value, is_writable) in enumerate(script.slots)
            if is_writable and _is_within(path, others) and id(value) not in saved
        }
        return {
            "changes": {path: tuple(change) for path, change in self._changes.items()},
            "starts": dict(self._starts),
            "values": values,
            "states": {path: attributes.get(script.roots, path).state_dict() for path in holders.values() if path},
            "parts": [parts[str(key)] for key, _ in plain.values(parts, ((key, 1) for key in parts))],
            "others": {path: _shape(script, path) for path in others},
        }

    @staticmethod
    def calls_to_repeat(state: dict[str, Any]) -> list[Call]:
        return [Change(*state["changes"][path]).call for path in state["others"]]

    def repeat(self, state: dict[str, Any], calls: set[Call]) -> list[str]:
        """Make those calls again. Return what went wrong."""
        trainer, owners, flaws = self._trainer, callbacks.owners(self._trainer), []
        self._changes = {path: Change(*change) for path, change in state["changes"].items()}
        self._starts = dict(state["starts"])
        calls = {call for call in calls if call[1] in owners}
        for epoch, name in sorted(calls, key=lambda call: (call[0], list(owners).index(call[1]))):
            if (start := self._starts.get((epoch, name))) is not None:
                Script(trainer).generators().write(start["random"])
                model_state.set_groups(trainer.lightning_module, trainer.optimizers, start["groups"])
            try:
                with loops.in_epoch(trainer, epoch), loggers.muted(trainer.loggers):
                    callbacks.call(trainer, owners[name], HOOK)
            except Exception as error:
                flaws.append(f"{type(owners[name]).__name__}.{HOOK} failed when it was called again ({error!r:.100})")
        return flaws

    def put_back(self, state: dict[str, Any]) -> list[str]:
        script, lost = Script(self._trainer), []
        for path, value in state["values"].items():
            is_in_place = Change(*state["changes"][path]).is_in_place
            is_filled = is_in_place and plain.fill(attributes.find(script.roots, path), value)
            lost += [path] * (not (is_filled or attributes.put(script.roots, path, value)))
        for path, value in state["parts"]:
            if not plain.fill(attributes.find(script.roots, path), value):
                attributes.put(script.roots, path, value)
        for path, saved in state["states"].items():
            if is_stateful(holder := attributes.find(script.roots, path)):
                holder.load_state_dict(saved)
        lost += [path for path, shape in state["others"].items() if _shape(script, path) != shape]
        return [f"{HOOK} set {'.'.join(map(str, path))}, which could not be set again" for path in lost[:3]]


def _clocks() -> tuple[float, float]:
    return time.time(), time.monotonic()


def _is_reading(value: object, since: tuple[float, float]) -> bool:
    """A time that a hook noted means nothing after a restart."""
    return type(value) is float and any(start <= value <= end for start, end in zip(since, _clocks(), strict=True))


def _is_within(path: Path, outer: set[Path]) -> bool:
    return any(path[:end] in outer for end in range(2, len(path)))


def _stateful_holder(script: Script, path: Path) -> Path | None:
    """The path of another library's object, such as a scheduler, that can save what changed in it."""
    holders = ((path[:end], attributes.find(script.roots, path[:end])) for end in range(2, len(path)))
    # The checkpoint has the optimizers.
    torchs = (torch.nn.Module, torch.optim.Optimizer)
    return next((outer for outer, holder in holders if is_stateful(holder) and not isinstance(holder, torchs)), None)


def _shape(script: Script, path: Path) -> tuple[str, int | None]:
    """Enough to tell whether calling the hook again has rebuilt the value."""
    value = attributes.find(script.roots, path)
    if type(value) in (list, dict):
        return type(value).__name__, len(value)
    return type(value).__name__, None if type(value) is float else plain.checksum(value)
