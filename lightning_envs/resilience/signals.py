"""Handlers that only note the signal. Saving inside one could interrupt a step or a collective."""

import contextlib
import signal
from collections.abc import Iterator
from types import FrameType
from typing import Any

received: set[int] = set()
# The requeue signals that we have taken over.
armed: set[int] = set()
held_back: dict[int, Any] = {}


class _Note:
    def __init__(self, previous: Any, *, pass_on: bool) -> None:
        self.previous = previous
        self._pass_on = pass_on

    def __call__(self, number: int, frame: FrameType | None) -> None:
        received.add(number)
        if self._pass_on and callable(self.previous):
            self.previous(number, frame)


def note(number: int, previous: Any, *, pass_on: bool = True) -> None:
    """Note the signal from now on, and then call the `previous` handler."""
    signal.signal(number, previous if isinstance(previous, _Note) else _Note(previous, pass_on=pass_on))


def arm(number: int) -> None:
    note(number, signal.getsignal(number))
    armed.add(number)
    # Lightning's children start with it blocked.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])


def disarm() -> None:
    """Lightning installs its own requeue handler only where there is none."""
    for number in armed:
        if isinstance(handler := signal.getsignal(number), _Note):
            signal.signal(number, handler.previous or signal.SIG_DFL)
    armed.clear()


def hold_back_submitit() -> None:
    """Its handler requeues and exits at once, so during a fit it waits until we have saved."""
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        handler = handler.previous if isinstance(handler, _Note) else handler
        if getattr(handler, "__qualname__", "") == "SignalHandler.checkpoint_and_try_requeue":
            held_back[number] = handler
            note(number, handler, pass_on=False)


def release_submitit() -> None:
    """Call the handler that was held back, if its signal came."""
    for number in list(held_back):
        handler = held_back.pop(number)
        signal.signal(number, _Note(handler, pass_on=True) if number in armed else handler)
        if number in received:
            received.remove(number)
            handler(number, None)


@contextlib.contextmanager
def blocked(numbers: set[int]) -> Iterator[None]:
    """Processes started in here inherit the mask, which outlives `exec` and any handler that they install."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
