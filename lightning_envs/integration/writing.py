"""A periodic save that a thread of rank 0 is writing, or a spare one that it holds."""

import atexit
import contextlib
import os
import signal
from collections.abc import Callable, Iterator

from lightning_envs.api import watching
from lightning_envs.core.deadline import Background
from lightning_envs.core.errors import LaunchTimeout
from lightning_envs.core.log import log
from lightning_envs.resilience.checkpoints import CheckpointDirectory
from lightning_envs.resilience.spare import Spare
from lightning_envs.session import session

_SECONDS_TO_WRITE = 6 * 3600.0
_SECONDS_IN_SILENCE = 2.0


class Writing:
    def __init__(
        self, directory: CheckpointDirectory, save: str, write: Callable[[], None], spare: Spare | None
    ) -> None:
        self._folder = directory.folder
        self._spare = spare
        self._pid = os.getpid()
        # There SIGTERM follows any rank's failure, and SIGKILL follows that.
        self._is_managed = session().is_managed(session().launch())
        self._thread = Background(
            lambda: write() if spare is None or spare.turns_out_needed() else directory.discard(save)
        )
        # A thread that wakes from a call into torch as Python exits aborts the process.
        atexit.register(self.wait_for_last_save)

    @property
    def is_busy(self) -> bool:
        return (self._spare is None or self._spare.is_needed) and not self._thread.wait(0)

    @contextlib.contextmanager
    def at_rest(self) -> Iterator[None]:
        """Nothing is written meanwhile, but a spare is kept."""
        with self._spare.undecided() if self._spare else contextlib.nullcontext(False) as is_held:
            if is_held:
                yield
                return
        self.wait_for_save()
        yield

    def wait_for_save(self) -> None:
        """Another save follows, so a spare is dropped. The watchdog knows a save by the word in a function's name."""
        if self._spare is not None:
            self._spare.decide(is_needed=False)
        with watching.saving():
            has_ended = self._thread.wait(_SECONDS_TO_WRITE)
        atexit.unregister(self.wait_for_last_save)
        if not has_ended:
            raise LaunchTimeout(
                f"A save in {self._folder} was not written within {_SECONDS_TO_WRITE / 3600:g} hours.\n"
                "Check that file system."
            )
        self._thread.result()

    def wait_for_last_save(self) -> None:
        """After an exception. Lightning ignores both signals by then, or only takes note of them."""
        if os.getpid() != self._pid:
            return
        if self._spare is not None:
            self._spare.decide(is_needed=True)
        with _putting_off_sigterm() if self._is_managed else contextlib.nullcontext(), contextlib.ExitStack() as stack:
            if not self._thread.wait(_SECONDS_IN_SILENCE):
                log.warning("Waiting for a save in %s. Ctrl-C ends the process without it.", self._folder)
                for number in filter(signal.getsignal, [signal.SIGINT, *[signal.SIGTERM] * (not self._is_managed)]):
                    stack.callback(signal.signal, number, signal.signal(number, signal.SIG_DFL))
            self.wait_for_save()


@contextlib.contextmanager
def _putting_off_sigterm() -> Iterator[None]:
    received = []
    before = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)
