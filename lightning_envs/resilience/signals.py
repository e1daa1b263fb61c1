"""Handlers that only note the signal. Saving inside one could interrupt a step or a collective."""

import contextlib
import signal
from collections.abc import Iterator
from types import FrameType
from typing import Any


class _Note:
    def __init__(self, received: set[int], previous: Any, *, pass_on: bool) -> None:
        self.previous = previous
        self._received = received
        self._pass_on = pass_on

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._received.add(number)
        if self._pass_on and callable(self.previous):
            self.previous(number, frame)


class Signals:
    def __init__(self) -> None:
        self.received: set[int] = set()
        # The requeue signals that we have taken over.
        self.armed: set[int] = set()
        self.held_back: dict[int, Any] = {}
        # It forks DataLoader workers only, with the signals blocked.
        self.fork_server: Any = None

    def note(self, number: int, previous: Any, *, pass_on: bool = True) -> None:
        """Note the signal from now on, and then call the `previous` handler."""
        is_ours = isinstance(previous, _Note)
        signal.signal(number, previous if is_ours else _Note(self.received, previous, pass_on=pass_on))

    def arm(self, number: int) -> None:
        self.note(number, signal.getsignal(number))
        self.armed.add(number)
        # Lightning's children start with it blocked.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])

    def disarm(self) -> None:
        """Lightning installs its own requeue handler only where there is none."""
        for number in self.armed:
            if isinstance(handler := signal.getsignal(number), _Note):
                signal.signal(number, handler.previous or signal.SIG_DFL)
        self.armed.clear()

    def hold_back_submitit(self) -> None:
        """Its handler requeues and exits at once, so during a fit it waits until we have saved."""
        for number in signal.valid_signals():
            handler = signal.getsignal(number)
            handler = handler.previous if isinstance(handler, _Note) else handler
            if getattr(handler, "__qualname__", "") == "SignalHandler.checkpoint_and_try_requeue":
                self.held_back[number] = handler
                self.note(number, handler, pass_on=False)

    def release_submitit(self) -> None:
        """Call the handler that was held back, if its signal came."""
        for number in list(self.held_back):
            handler = self.held_back.pop(number)
            signal.signal(number, _Note(self.received, handler, pass_on=True) if number in self.armed else handler)
            if number in self.received:
                self.received.remove(number)
                handler(number, None)


@contextlib.contextmanager
def blocked(numbers: set[int]) -> Iterator[None]:
    """Processes started in here inherit the mask, which outlives `exec` and any handler that they install."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
