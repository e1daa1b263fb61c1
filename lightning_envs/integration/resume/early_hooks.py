"""Notice a script that keeps what a load gives it, and looks for it in a hook that comes before our load.

Lightning loads before those hooks. We load after them, since the optimizers must be compared first. Nor is it safe to
call them again: they may register hooks, or make folders.
"""

import contextlib
import dis
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

from lightning_envs.integration.compat import callbacks

_HOOKS = ("configure_optimizers", "on_fit_start")


class EarlyHooks:
    """Made before the fit's set-up."""

    def __init__(self, trainer: Any) -> None:
        self._hooks = [
            (owner, hook, {name for name, value in vars(owner).items() if value is not None})
            for owner in callbacks.owners(trainer).values()
            for hook in _HOOKS
            if hasattr(owner, hook) and callbacks.is_the_scripts(owner, hook)
        ]

    @contextlib.contextmanager
    def watching_the_load(self, flaws: list[str]) -> Iterator[None]:
        before = [({**vars(owner)}, _filled(owner)) for owner, *_ in self._hooks]
        yield
        for (owner, hook, at_first), (values, filled) in zip(self._hooks, before, strict=True):
            read, assigned = _attributes_in(owner, hook)
            for name in sorted(read & _filled(owner)):
                # What was there before our load may have come from the script's older `ckpt_path`.
                is_replaced = name not in at_first | assigned and vars(owner)[name] is not values.get(name)
                if is_replaced or name not in filled:
                    flaws.append(
                        f"{type(owner).__name__}.{hook} has looked for `{name}` before it was loaded "
                        "(use it in on_train_start)"
                    )


def _filled(owner: object) -> set[str]:
    return {
        name for name, each in vars(owner).items() if each is not None and not (type(each) in (list, dict) and not each)
    }


def _attributes_in(owner: object, hook: str) -> tuple[set[str], set[str]]:
    """The owner's attributes that the hook reads and those that it assigns, also through the owner's other methods."""
    read, assigned, waiting = {hook}, set(), [hook]
    while waiting:
        method = inspect.getattr_static(owner, name := waiting.pop(), None)
        function = inspect.unwrap(method) if inspect.isfunction(method) else None
        if not inspect.isfunction(function) or not callbacks.is_the_scripts(owner, name):
            continue
        steps = (step for step in dis.get_instructions(function) if step.opname != "EXTENDED_ARG")
        for before, step in itertools.pairwise(steps):
            # A newer Python loads two variables in one step.
            subject = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
            if subject != function.__code__.co_varnames[:1] or not isinstance(step.argval, str):
                continue
            if step.opname == "STORE_ATTR":
                assigned.add(step.argval)
            # A constant is an argument of `getattr` or `hasattr`.
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST"):
                waiting += {step.argval} - read
                read.add(step.argval)
    return read, assigned
