"""Saves that build on a checkpoint of the script's, which is taken in mid-step and lacks what an exact resume needs.

At the next boundary we add only what differs by then, and our own state. The script's file stays as it is.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from lightning_envs.core.log import log
from lightning_envs.integration.compat import checkpoints
from lightning_envs.integration.load_hooks import Load
from lightning_envs.resilience import difference
from lightning_envs.resilience.checkpoints import CheckpointDirectory, Save, stamps_in
from lightning_envs.resilience.guard import Guard

_PART = "difference"


@dataclass(frozen=True)
class Base:
    path: str
    global_step: int
    # Only rank 0 has them.
    signatures: set[difference.Signature]


def describe(trainer: Any, checkpoint: dict[str, Any], path: str) -> Base:
    is_compared = trainer.is_global_zero and not checkpoints.is_sharded(trainer)
    signatures = difference.signatures(checkpoint) if is_compared else set()
    return Base(absolute(path), trainer.global_step, signatures)


def absolute(path: str) -> str:
    return path if "://" in path else os.path.realpath(path)


def write(trainer: Any, base: Base, directory: CheckpointDirectory, name: str) -> None:
    """All ranks call this."""

    def receive(checkpoint: dict[str, Any]) -> None:
        if trainer.is_global_zero:
            directory.save_part(name, _PART, difference.without(checkpoint, base.signatures))
            # The file that has the name now may be an older one.
            if not checkpoints.is_asynchronous(trainer):
                directory.link_base(name, base.path)

    checkpoints.dump(trainer, receive)


@contextlib.contextmanager
def protecting(save: Save, path: str) -> Iterator[None]:
    """Surround the script's write to `path`. From another file system, its new file is copied into the old one."""
    real, is_unlinked = os.path.realpath(path), False
    with contextlib.suppress(OSError):
        if os.path.samefile(save.link, path) and os.stat(path).st_dev != os.stat(tempfile.gettempdir()).st_dev:
            os.unlink(real)
            is_unlinked = True
    try:
        yield
    finally:
        # The write may have failed before it made a file.
        if is_unlinked and not os.path.lexists(real):
            with contextlib.suppress(OSError):
                os.link(save.link, real)


def is_gone(trainer: Any, base: Base) -> bool:
    """The script has moved its file, as after an upload. A plugin of its own may keep it elsewhere."""
    return checkpoints.saves_plainly(trainer) and "://" not in base.path and not os.path.exists(base.path)


def fields(trainer: Any, base: Base) -> dict[str, Any]:
    """For the save's record."""
    return {"base": base.path, "base_stamps": stamps_in(base.path) if checkpoints.is_sharded(trainer) else None}


@contextlib.contextmanager
def loading(trainer: Any, guard: Guard, save: Save) -> Iterator[Load]:
    """Surround Lightning's load of `save.path`."""
    with contextlib.ExitStack() as stack:
        if "base" in save.record:
            stack.enter_context(checkpoints.changing_loads(trainer, lambda base: {**base, **_filled(save, base)}))
        stack.enter_context((load := Load(trainer, guard)).running())
        yield load


def newest_whole(trainer: Any, save: Save) -> Save | None:
    """Return the save, the one before it if it is torn, or None. For rank 0."""
    for each in (save, *([Save(save.directory, save.record["earlier"])] if save.record.get("earlier") else [])):
        if (torn := each.torn_file()) is not None:
            flaw = f"{torn} is cut short or gone"
        elif "base" not in each.record or (found := _flaw_of_base(trainer, each, each.path)) is None:
            return each
        elif os.path.exists(each.link) and _flaw_of_base(trainer, each, each.link) is None:
            return replace(each, record={**each.record, "base": each.link, "scripts": each.path})
        else:
            flaw = f"{each.path} is torn, gone or replaced ({found:.150})"
        log.warning("The checkpoint of step %d is passed over: %s.", each.record["global_step"], flaw)
    return None


def _flaw_of_base(trainer: Any, save: Save, path: str) -> str | None:
    if (stamps := save.record["base_stamps"]) is not None:
        return None if stamps_in(path) == stamps else "its files have changed"
    try:
        _filled(save, checkpoints.read_own(trainer, path))
    except Exception as error:
        # What a torn file raises is up to torch and the script's plugin.
        return " ".join(f"{type(error).__name__}: {error}".split())
    return None


def _filled(save: Save, base: dict[str, Any]) -> Any:
    return difference.filled(save.part(_PART, torch.device("cpu")), base)
