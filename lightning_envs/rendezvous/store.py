"""torch's TCPStore, without its traps."""

import functools
import json
import socket
import struct
import threading
from datetime import timedelta
from typing import Any, NamedTuple

from torch.distributed import TCPStore

from lightning_envs.core.deadline import DEFAULT_SECONDS, LONGEST_SECONDS, Deadline, timeout_seconds
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.log import log
from lightning_envs.core.route import LOOPBACK
from lightning_envs.rendezvous import addresses, keepalive

# Under the 8 MiB that the server accepts in one value.
LARGEST_MESSAGE = 4 * 2**20
_ABSENT = "?"
_KEYS_A_REQUEST = 1000
_SECONDS_PAST_A_TURN = 60
_SECONDS_IN_A_CROWD = 60
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
_DECODER = json.JSONDecoder()
# How a TCPStore client opens: a validation with a magic number, then a ping whose four bytes come back.
_GREETING = struct.pack("=BIB4s", 0, 0x3C85F7CE, 13, b"envs")
# The rendezvous, the pre-emption watch, and a process group that connects by itself.
_SOCKETS_A_RANK = 3


class Unreachable(Exception):
    """The message completes the sentence "At HOST:PORT, ..."."""


class Refused(Unreachable):
    pass


class Place(NamedTuple):
    """Where a store is, as seen from this host."""

    port: int
    # The name by which it was reached, the address that this stood for, and this end's address.
    host: str = LOOPBACK
    address: str = LOOPBACK
    own_address: str = LOOPBACK


class StoreClient:
    """One connection to a store, carrying JSON under keys that start with the launch's identity."""

    def __init__(self, place: Place, prefix: str, store: TCPStore | None = None) -> None:
        """Without a `store`, it connects when it is first used."""
        self.place = place
        self.prefix = prefix
        self._store = store
        self._connecting = threading.Lock()

    @property
    def store(self) -> TCPStore:
        if self._store is None:
            with self._connecting:
                self._store = self._store or self._connect()
        return self._store

    def put(self, key: str, value: object) -> None:
        self.store.set(self.prefix + key, encode(value))

    def put_first(self, key: str, value: object) -> Any:
        """Put the value unless there is one, and return the one that counts."""
        return decode(self.store.compare_set(self.prefix + key, "", encode(value)))

    def put_many(self, values: dict[str, object]) -> None:
        for keys in _batches(list(values)):
            texts = [encode(values[key]) for key in keys]
            self.store.multi_set([self.prefix + key for key in keys], texts)  # type: ignore[attr-defined]

    def peek(self, key: str) -> Any:
        """Return the value, or None at once if there is none."""
        # Unlike `get`, this neither waits nor needs a `check` first.
        content = self.store.compare_set(self.prefix + key, _ABSENT, _ABSENT)
        return None if content == _ABSENT.encode() else decode(content)

    def peek_many(self, keys: list[str]) -> list[Any]:
        found: list[Any] = []
        for batch in _batches(keys):
            full_keys = [self.prefix + key for key in batch]
            whole = self.store.check(full_keys)
            found += map(decode, self.store.multi_get(full_keys)) if whole else map(self.peek, batch)
        return found

    def wait(self, key: str) -> None:
        """Block until the key is set, deaf to signals: run this in the background."""
        # A fit may last longer than torch can count.
        while True:
            turn = Deadline(LONGEST_SECONDS)
            try:
                return self.store.wait([self.prefix + key], timedelta(seconds=turn.seconds + _SECONDS_PAST_A_TURN))
            except RuntimeError:
                if not turn.passed:
                    raise

    def wait_for(self, key: str) -> Any:
        self.wait(key)
        return self.peek(key)

    def delete(self, *keys: str) -> None:
        for key in keys:
            self.store.delete_key(self.prefix + key)

    def count(self, key: str, amount: int = 1) -> int:
        return self.store.add(self.prefix + key, amount)

    def enlist(self, key: str, *numbers: int) -> None:
        self.store.append(self.prefix + key, "".join(f"{each}," for each in numbers))  # type: ignore[attr-defined]

    def enlisted(self, key: str) -> list[int]:
        content = self.store.compare_set(self.prefix + key, _ABSENT, _ABSENT)
        return [int(number) for number in content[:LARGEST_MESSAGE].split(b",")[:-1] if number.isdigit()]

    def count_enlisted(self, key: str) -> int:
        """Rank 0 polls this, and parsing thousands of numbers each time would cost it more than the rest."""
        return self.store.compare_set(self.prefix + key, _ABSENT, _ABSENT).count(b",")

    def another(self) -> "StoreClient":
        """A blocked call holds its connection, so whoever must not wait for it needs a second one."""
        return connect(self.place.address, self.place.port, self.prefix, patience=10)

    def _connect(self) -> TCPStore:
        """Thousands of ranks may do so at once, and the store has listened before: only a refusal is final."""
        deadline = Deadline(min(_SECONDS_IN_A_CROWD, timeout_seconds()))
        while True:
            try:
                return connect(self.place.address, self.place.port, self.prefix, max(1, deadline.left)).store
            except Unreachable as error:
                if deadline.passed or isinstance(error, Refused):
                    raise LaunchError(
                        f"Rank 0 is out of reach: at {addresses.endpoint(self.place.host, self.place.port)}, {error}.\n"
                        "If it has ended, its own output has the cause."
                    ) from None
            deadline.pause(1)


def listen(port: int, prefix: str, world_size: int) -> StoreClient | None:
    """Open a store, or return None if the port is taken. A process group of this process can share it."""
    _make_room_for(world_size)
    try:
        store = _open(LOOPBACK, port, is_master=True, multi_tenant=True)
    except RuntimeError:
        return None
    return StoreClient(Place(store.port), prefix, store)


def connect(host: str, port: int, prefix: str, patience: float) -> StoreClient:
    """Connect only to what has answered as a store: torch's client retries noisily, and waits for ever on silence."""
    failure = Unreachable("the name did not resolve")
    for address in addresses.resolve(host):
        try:
            own_address = _greet(address, port, patience)
            client = StoreClient(Place(port, host, address, own_address), prefix, _open(address, port))
            if address != own_address:
                keepalive.keep_alive(address, port)
            return client
        except Unreachable as error:
            failure = error
        except RuntimeError:
            failure = Unreachable("the connection was lost")
    raise failure


def _open(address: str, port: int, **options: Any) -> TCPStore:
    store = TCPStore(address, port, timeout=timedelta(seconds=30), wait_for_workers=False, **options)
    store.set_timeout(timedelta(seconds=DEFAULT_SECONDS))
    return store


def _greet(address: str, port: int, patience: float) -> str:
    """Return the address of this end."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.settimeout(patience)
            probe.connect((address, port))
            if not _answers(probe) and _greeting_is_current():
                raise Unreachable("another program holds the port, and nothing answered as a store")
            return str(probe.getsockname()[0])
    except ConnectionRefusedError:
        raise Refused("the connection was refused") from None
    except TimeoutError:
        raise Unreachable("nothing answered; a firewall may block the port") from None
    except OSError as error:
        raise Unreachable(f"nothing answered ({error.strerror})") from None


def _answers(probe: socket.socket) -> bool:
    try:
        probe.sendall(_GREETING)
        return probe.recv(4) == _GREETING[-4:]
    except OSError:
        return False


@functools.cache
def _greeting_is_current() -> bool:
    """Should a later torch change its protocol, silence proves nothing and the client is tried anyway."""
    server = _open(LOOPBACK, 0, is_master=True)
    with socket.create_connection((LOOPBACK, server.port), timeout=10) as probe:
        return _answers(probe)


def _batches(keys: list[str]) -> list[list[str]]:
    """A request with all keys of a very large job would stall the server."""
    return [keys[start : start + _KEYS_A_REQUEST] for start in range(0, len(keys), _KEYS_A_REQUEST)]


def encode(value: object) -> Any:
    """Without escapes beyond JSON's own, so a shared value at most doubles."""
    return _ENCODER.encode(value).encode(errors="surrogatepass")


def decode(content: bytes | bytearray) -> Any:
    try:
        if len(content) > LARGEST_MESSAGE:
            raise ValueError("too long")
        return _DECODER.decode(content.decode(errors="surrogatepass"))
    except (ValueError, RecursionError):
        raise LaunchError(
            "Another program wrote into the ranks' store.\nLaunch again with another MASTER_PORT."
        ) from None


def _make_room_for(world_size: int) -> None:
    try:
        import resource
    except ImportError:
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _SOCKETS_A_RANK * world_size + 512
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return
    granted = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (granted, hard))
    if granted < wanted:
        log.warning(
            "%d ranks may need %d open files, but the limit is %d. Raise `ulimit -Hn`.", world_size, wanted, hard
        )
