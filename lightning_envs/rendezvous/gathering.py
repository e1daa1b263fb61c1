"""The first of a host's ranks to reach an occasion speaks for the others, so that rank 0's work grows with the hosts.

They meet at an abstract Unix socket, which leaves no file. A rank that is late, or cannot get there, speaks for itself.
"""

import contextlib
import errno
import os
import select
import socket
import struct
import sys
from typing import Any

from lightning_envs.core import files
from lightning_envs.core.deadline import Background, Deadline, wait_attentively
from lightning_envs.core.launch import Launch
from lightning_envs.rendezvous import store

# Below that, a gathering costs more than it saves.
FEWEST_RANKS = 17
SECONDS_TO_GATHER = 1.0
# The requests of so many ranks fit into one value of the store.
MOST_RANKS, LONGEST_REQUEST = 256, 4096
_SECONDS_TO_SEND = 10.0
_AT_ONCE = int(getattr(socket, "MSG_DONTWAIT", 0) | getattr(socket, "MSG_NOSIGNAL", 0))
_CREDENTIALS = struct.Struct("iII")


class Channel:
    """Lines of JSON between a delegate and one rank."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._received = bytearray()
        self._has_ended = False

    def send(self, value: object) -> bool:
        return self.send_encoded(store.encode(value))

    def send_encoded(self, content: bytes) -> bool:
        unsent, patience = content + b"\n", None
        while True:
            try:
                unsent = unsent[self._socket.send(unsent, _AT_ONCE) :]
            except BlockingIOError:
                pass
            except OSError:
                return False
            if not unsent:
                return True
            patience = patience or Deadline(_SECONDS_TO_SEND)
            if not _is_ready(self._socket, select.POLLOUT, patience.left):
                return False

    def wait(self, seconds: float) -> bool:
        """Tell whether a line has come in time, or the other end is gone."""
        return self._has_ended or b"\n" in self._received or wait_attentively(self._read, seconds)

    def receive(self, seconds: float) -> Any:
        """Return None if the other end is gone or silent."""
        if not self.wait(seconds) or b"\n" not in self._received:
            return None
        line, _, self._received = self._received.partition(b"\n")
        return store.decode(line)

    def last_word(self) -> Any:
        """What has come so far. Whatever is sent later fails at the other end."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)
        return self.receive(0)

    def interrupt(self) -> None:
        """End the waits at both ends, also if a forked worker has the socket too."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()
        self._socket.close()
        self._has_ended = True

    def _read(self, seconds: float) -> bool:
        if _is_ready(self._socket, select.POLLIN, seconds):
            try:
                chunk = self._socket.recv(2**16)
            except OSError:
                chunk = b""
            self._received += chunk
            self._has_ended = not chunk or len(self._received) > store.LARGEST_MESSAGE
        return self._has_ended or b"\n" in self._received


class Delegate:
    """With no listener, it is a rank that speaks only for itself."""

    def __init__(self, listener: socket.socket | None = None, size: int = 1) -> None:
        self._listener = listener
        self._size = size
        self.followers: list[Channel] = []

    def admit(self, greeting: object, seconds: float) -> None:
        """Wait for the others, but for at most a third of the caller's `seconds`."""
        if (listener := self._listener) is None:
            return
        patience, encoded = Deadline(min(SECONDS_TO_GATHER, seconds / 3)), store.encode(greeting)
        try:
            while len(self.followers) < self._size - 1 and _is_ready(listener, select.POLLIN, patience.left):
                if _is_own_user(connection := listener.accept()[0]):
                    self.followers.append(follower := Channel(connection))
                    follower.send_encoded(encoded)
                else:
                    connection.close()
        except OSError:
            pass
        except BaseException:
            self.close()
            raise
        if len(self.followers) == self._size - 1:
            self._stop_listening()
        else:
            # Else a late rank would become a delegate, and wait for those that have been here.
            Background(lambda: _turn_away(listener))

    def collect(self, seconds: float) -> list[Any]:
        """Return a request for each follower. One that makes none in time is a follower no longer."""
        patience, requests = Deadline(seconds), []
        for follower in list(self.followers):
            if request := follower.receive(patience.left) or follower.last_word():
                requests.append(request)
            else:
                self.followers.remove(follower)
                follower.close()
        return requests

    def tell(self, value: object) -> None:
        for follower in self.followers:
            follower.send(value)

    def close(self) -> None:
        self._stop_listening()
        followers, self.followers = self.followers, []
        for follower in followers:
            follower.close()

    def _stop_listening(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            with listener, contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)


def is_worthwhile(launch: Launch) -> bool:
    return launch.world_size >= FEWEST_RANKS and sys.platform == "linux"


def namespace() -> str | None:
    """The ranks of a node can gather if this is the same for them: containers may each have their own."""
    try:
        return os.readlink("/proc/self/ns/net")
    except OSError:
        return None


def arrive(name: object, size: int) -> Delegate | Channel:
    """`size` ranks are expected. A delegate must then `admit`, and a follower is one only once it is greeted."""
    # Any user of the host can list the addresses, and the name may hold the launch's secret.
    address, patience = f"\0lightning_envs/{files.digest(name, length=32)}", Deadline(SECONDS_TO_GATHER)
    with contextlib.suppress(OSError):
        while 1 < size <= MOST_RANKS and not patience.passed:
            # Connecting to a full queue would block.
            own = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            if own.connect_ex(address) == 0:
                if _is_own_user(own):
                    return Channel(own)
                own.close()
                break
            try:
                own.bind(address)
                own.listen(MOST_RANKS)
                return Delegate(own, size)
            except OSError as error:
                own.close()
                if error.errno != errno.EADDRINUSE:
                    raise
            patience.pause(0.01)
    return Delegate()


def gather(name: str, size: int, seconds: float) -> Delegate | Channel:
    party = arrive(name, size)
    if isinstance(party, Delegate):
        party.admit(True, seconds)
    elif party.receive(SECONDS_TO_GATHER) is None:
        party.close()
        return Delegate()
    return party


def _is_own_user(connection: socket.socket) -> bool:
    """An abstract socket has no permissions."""
    _, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.geteuid())


def _is_ready(connection: socket.socket, event: int, seconds: float) -> bool:
    """`select` fails on the high descriptors that rank 0's host may have."""
    poll = select.poll()
    poll.register(connection, event)
    return bool(poll.poll(1000 * seconds))


def _turn_away(listener: socket.socket) -> None:
    with contextlib.suppress(OSError):
        listener.setblocking(True)
        while True:
            listener.accept()[0].close()
