"""Handlers that only note the signal. Saving inside one could interrupt a step or a collective."""

import contextlib
import functools
import os
import signal
import threading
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


class _Early(_Note):
    """Lightning, and a script, install their own handler only where there is none. This one must not hinder them."""

    def __eq__(self, other: object) -> bool:
        return other is self or other is signal.SIG_DFL

    __hash__ = _Note.__hash__


class _ForThisProcess(_Note):
    """A forked child gets the handler from before, or `terminate()` would not end it."""


class Signals:
    def __init__(self) -> None:
        self.received: set[int] = set()
        # The requeue signals that we have taken over.
        self.armed: set[int] = set()
        # The signal that is noted until someone takes it over.
        self.expected: set[int] = set()
        self.protects_workers = False
        # Where this process and its workers dump their stacks when the watchdog signals them.
        self.stack_file: str | None = None
        self.held_back: dict[int, Any] = {}
        # It forks DataLoader workers only, with the signals blocked.
        self.fork_server: Any = None

    def note(self, number: int, previous: Any, *, pass_on: bool = True) -> None:
        """Note the signal from now on, and then call the `previous` handler."""
        previous = signal.SIG_DFL if isinstance(previous, _Early) else previous
        is_ours = isinstance(previous, _Note)
        signal.signal(number, previous if is_ours else _Note(self.received, previous, pass_on=pass_on))

    def note_sigterm_here(self) -> None:
        """Where stock Lightning, or plain Python, would have no handler."""
        if not isinstance(previous := signal.getsignal(signal.SIGTERM), _Note):
            _spare_forked_children()
            signal.signal(signal.SIGTERM, _ForThisProcess(self.received, previous, pass_on=True))

    def expect(self, number: int) -> None:
        """Survive the signal, unless the script has a handler."""
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _Early(self.received, signal.SIG_DFL, pass_on=False))
            self.expected.add(number)
            self.protects_workers = True

    def arm(self, numbers: tuple[int, ...]) -> None:
        """Any but the first is taken only where the script has no handler. With none, only SIGTERM means anything."""
        self.protects_workers = True
        self.received -= self.expected - self.armed - set(numbers)
        for number in numbers:
            handler = signal.getsignal(number)
            if number == numbers[0] or isinstance(handler, _Note) or not callable(handler):
                self.note(number, handler)
                self.armed.add(number)
            else:
                self.armed.discard(number)
            # Lightning's children start with it blocked.
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
        self._restore(self.expected - self.armed)

    def disarm(self) -> None:
        """Lightning installs its own requeue handler only where there is none."""
        self._restore(self.armed | self.expected)
        self.armed.clear()
        self.protects_workers = False

    def _restore(self, numbers: set[int]) -> None:
        for number in numbers:
            if isinstance(handler := signal.getsignal(number), _Note):
                signal.signal(number, handler.previous or signal.SIG_DFL)
        self.expected.clear()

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


def give_back_sigterm() -> None:
    """Undo `note_sigterm_here`."""
    if isinstance(handler := signal.getsignal(signal.SIGTERM), _ForThisProcess):
        signal.signal(signal.SIGTERM, handler.previous or signal.SIG_DFL)


@functools.cache
def _spare_forked_children() -> None:
    """The signal is blocked meanwhile, since a child forgets one that comes before it has its handler."""
    masks = threading.local()

    def before() -> None:
        masks.before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def after() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.before)

    def in_child() -> None:
        give_back_sigterm()
        after()

    os.register_at_fork(before=before, after_in_parent=after, after_in_child=in_child)


@contextlib.contextmanager
def blocked(numbers: set[int]) -> Iterator[None]:
    """Processes started in here inherit the mask, which outlives `exec` and any handler that they install."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
