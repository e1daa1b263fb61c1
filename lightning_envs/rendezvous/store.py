"""torch's TCPStore, without its traps."""

import contextlib
import functools
import json
import socket
import struct
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch.distributed import TCPStore

from lightning_envs.core.deadline import DEFAULT_SECONDS, LONGEST_SECONDS
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.log import log
from lightning_envs.core.route import LOOPBACK
from lightning_envs.rendezvous import addresses

# Under the 8 MiB that the server accepts in one value.
LARGEST_MESSAGE = 4 * 2**20
_ABSENT = "?"
_KEYS_A_REQUEST = 1000
# How a TCPStore client opens: a validation with a magic number, then a ping whose four bytes come back.
_GREETING = struct.pack("=BIB4s", 0, 0x3C85F7CE, 13, b"envs")
# The rendezvous, the pre-emption watch, and a process group that connects by itself.
_SOCKETS_A_RANK = 3


class Unreachable(Exception):
    """The message completes the sentence "At HOST:PORT, ..."."""


class Refused(Unreachable):
    pass


@dataclass(frozen=True)
class StoreClient:
    """One connection to a store, carrying JSON under keys that start with the launch's identity."""

    store: TCPStore
    prefix: str
    # The name by which the store was reached, and this end's address.
    host: str = LOOPBACK
    own_address: str = LOOPBACK

    def put(self, key: str, value: object) -> None:
        self.store.set(self.prefix + key, _encode(value))

    def put_many(self, values: dict[str, object]) -> None:
        for keys in _batches(list(values)):
            texts = [_encode(values[key]) for key in keys]
            self.store.multi_set([self.prefix + key for key in keys], texts)  # type: ignore[attr-defined]

    def peek(self, key: str) -> Any:
        """Return the value, or None at once if there is none."""
        # Unlike `get`, this neither waits nor needs a `check` first.
        content = self.store.compare_set(self.prefix + key, _ABSENT, _ABSENT)
        return None if content == _ABSENT.encode() else _decode(content)

    def peek_many(self, keys: list[str]) -> list[Any]:
        found: list[Any] = []
        for batch in _batches(keys):
            full_keys = [self.prefix + key for key in batch]
            whole = self.store.check(full_keys)
            found += map(_decode, self.store.multi_get(full_keys)) if whole else map(self.peek, batch)
        return found

    def wait_for(self, key: str) -> Any:
        """Block until the key is set, deaf to signals: run this in the background."""
        self.store.wait([self.prefix + key], timedelta(seconds=LONGEST_SECONDS + 60))
        return self.peek(key)

    def count(self, key: str, amount: int = 1) -> int:
        return self.store.add(self.prefix + key, amount)

    def enlist(self, key: str, number: int) -> None:
        self.store.append(self.prefix + key, f"{number},")  # type: ignore[attr-defined]

    def enlisted(self, key: str) -> list[int]:
        content = self.store.compare_set(self.prefix + key, _ABSENT, _ABSENT)
        return [int(number) for number in content[:LARGEST_MESSAGE].split(b",")[:-1] if number.isdigit()]

    def another(self) -> "StoreClient":
        """A blocked call holds its connection, so whoever must not wait for it needs a second one."""
        return connect(self.store.host, self.store.port, self.prefix, patience=10)


def listen(port: int, prefix: str, world_size: int) -> StoreClient | None:
    """Open a store, or return None if the port is taken. A process group of this process can share it."""
    _make_room_for(world_size)
    try:
        return StoreClient(_open(LOOPBACK, port, is_master=True, multi_tenant=True), prefix)
    except RuntimeError:
        return None


def connect(host: str, port: int, prefix: str, patience: float) -> StoreClient:
    """Connect only to what has answered as a store: torch's client retries noisily, and waits for ever on silence."""
    failure = Unreachable("the name did not resolve")
    for address in addresses.resolve(host):
        try:
            own_address = _greet(address, port, patience)
            return StoreClient(_open(address, port), prefix, host, own_address)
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


def _encode(value: object) -> Any:
    """Without escapes beyond JSON's own, so a shared value at most doubles."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="surrogatepass")


def _decode(content: bytes) -> Any:
    if len(content) <= LARGEST_MESSAGE:
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(content)
    raise LaunchError("Another program wrote into the ranks' store.\nLaunch again with another MASTER_PORT.")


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
