"""Follow each save of the script's ModelCheckpoint with one of ours, as far as there is time for that."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from lightning_envs.integration import bases
from lightning_envs.integration.bases import Base
from lightning_envs.integration.compat import checkpoints
from lightning_envs.integration.saving import Saver
from lightning_envs.resilience.checkpoints import Save
from lightning_envs.session import session

# No one has asked for the saves that follow the script's. They get so many seconds, a share of the process's time, and
# a share of what the script's saves take.
_FREE_SECONDS = 10.0
_FREE_SHARE = 0.01
_SHARE_OF_THE_SCRIPTS = 0.5
_START = time.monotonic()


class Follower:
    def __init__(self, trainer: Any, saver: Saver) -> None:
        self._trainer = trainer
        self._saver = saver
        # The script's checkpoint that no save has followed yet.
        self.base: Base | None = None
        self._had_time = False

    @contextlib.contextmanager
    def watching_the_script(self) -> Iterator[None]:
        """Surround the save of a ModelCheckpoint."""
        with self._saver.at_rest():
            start, spent = time.monotonic(), session().seconds_following
        with (
            self._saver.knowing_the_save(),
            contextlib.ExitStack() as stack,
            checkpoints.around_writes(
                self._trainer,
                lambda path: self._protect_base(stack, path),
                lambda checkpoint, path: self._note_scripts(stack, checkpoint, path),
            ),
        ):
            yield
        own = session().seconds_following - spent
        session().seconds_following -= _SHARE_OF_THE_SCRIPTS * (time.monotonic() - start - own)

    def note_any_save(self) -> None:
        if not self._saver.is_known_save:
            self._add_nothing()

    def _add_nothing(self) -> None:
        with self._saver.at_rest():
            self._saver.note_outdated()

    def _protect_base(self, stack: contextlib.ExitStack, path: str) -> None:
        with self._saver.at_rest():
            if self._saver.latest is not None:
                stack.enter_context(bases.protecting(Save(self._saver.directory, self._saver.latest), path))

    def _note_scripts(self, protection: contextlib.ExitStack, checkpoint: dict[str, Any], path: str) -> None:
        """Of two at one step the first is kept, since `last.ckpt` comes second and will be overwritten."""
        # What the script does with its new file, such as moving it away, is not to bring back the old one.
        protection.close()
        if self.base is None or self.base.global_step != self._trainer.global_step:
            with self._spending():
                self.base = bases.describe(self._trainer, checkpoint if self._has_time() else {}, path)

    def follow(self, stage: str, *, again: bool = False) -> None:
        """Add to the script's checkpoint. With `again`, the next boundary is to do so once more."""
        base, self.base = self.base, self.base if again else None
        assert base is not None
        # Only its own strategy could save what has changed in a sharded model.
        if checkpoints.is_sharded(self._trainer) and base.global_step != self._trainer.global_step:
            self._add_nothing()
            return
        # An addition to nothing would still displace an earlier save.
        adds = not self._trainer.is_global_zero or (self._had_time and not bases.is_gone(self._trainer, base))
        if self._trainer.strategy.reduce_boolean_decision(adds, all=True):
            self._saver.wait_for_save_on_all_ranks()
            with self._spending():
                self._saver.save_after(base, stage)
        else:
            self._add_nothing()

    def pass_over_base(self) -> None:
        self.base = None
        self._add_nothing()

    def _has_time(self) -> bool:
        self._had_time = session().seconds_following < _FREE_SECONDS + _FREE_SHARE * (time.monotonic() - _START)
        return self._had_time

    @contextlib.contextmanager
    def _spending(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        session().seconds_following += time.monotonic() - start
