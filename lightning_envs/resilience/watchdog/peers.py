"""Ranks ask each other directly: the store is rank 0's, and rank 0 may be the one that is stuck.

How a question fails is evidence too. The kernel accepts a connection for a process that cannot answer.
"""

import asyncio
import contextlib
import errno
import json
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_envs.resilience.watchdog import stacks

FROZEN, UNREACHABLE, GONE = "frozen", "unreachable", "gone"
_LONGEST_MESSAGE = 2**18
_AT_ONCE = 500


class Peer(NamedTuple):
    rank: int
    host: str
    address: str
    port: int
    # A connection to this one has the rank dump its stack into the file.
    dump_port: int
    pid: int
    # With the pid, it tells this process from all others.
    started: float
    stack_file: str | None


class Listener:
    def __init__(self, *, dumps: bool) -> None:
        self._socket, self._dump_socket = _listen(), _listen() if dumps else None
        self.port: int = self._socket.getsockname()[1]
        self.dump_port: int = self._dump_socket.getsockname()[1] if self._dump_socket else 0
        if self._dump_socket is not None:
            stacks.dump_at_a_connection(self._dump_socket, is_on=True)

    def serve(self, seconds: float, key: str, answer: Callable[[dict[str, Any]], object]) -> None:
        """Answer one question, if one comes in time. Only the launch's ranks know the `key`."""
        try:
            self._socket.settimeout(seconds)
            connection, _ = self._socket.accept()
        except OSError:
            return
        with connection, connection.makefile("rb") as file:
            connection.settimeout(0.5)
            try:
                question = json.loads(file.readline(_LONGEST_MESSAGE))
            except (OSError, ValueError, RecursionError):
                return
            if isinstance(question, dict) and question.get("key") == key:
                reply = _line(answer(question))
                with contextlib.suppress(OSError):
                    connection.sendall(reply)

    def close(self) -> None:
        dump_socket, self._dump_socket = self._dump_socket, None
        if dump_socket is not None:
            stacks.dump_at_a_connection(dump_socket, is_on=False)
        for each in filter(None, (self._socket, dump_socket)):
            # Forked workers have the socket too.
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()


def _listen() -> socket.socket:
    is_dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else socket.AF_INET
    return socket.create_server(("", 0), family=family, dualstack_ipv6=is_dual, backlog=4096)


def stack_of(peer: Peer) -> stacks.Stack:
    """For a rank that does not answer. One that is stopped dumps nothing."""
    if not (peer.stack_file and peer.dump_port):
        return []
    return stacks.await_dump(
        peer.stack_file, lambda: socket.create_connection((peer.address, peer.dump_port), 0.3).close()
    )


def ask(peers: list[Peer], question: dict[str, Any], seconds: float) -> dict[int, dict[str, Any]]:
    """By rank: the answer, with the times of asking and hearing; or else only why the rank is `silent`."""

    async def ask_all() -> list[dict[str, Any]]:
        turns = asyncio.Semaphore(_AT_ONCE)

        async def in_turn(peer: Peer) -> dict[str, Any]:
            async with turns:
                answer = {"silent": UNREACHABLE}
                with contextlib.suppress(asyncio.TimeoutError, TimeoutError):
                    await asyncio.wait_for(_ask(peer, question, answer), seconds + len(peers) / 1000)
                return answer

        return await asyncio.gather(*map(in_turn, peers))

    return dict(zip((peer.rank for peer in peers), asyncio.run(ask_all()), strict=True))


async def _ask(peer: Peer, question: dict[str, Any], answer: dict[str, Any]) -> None:
    try:
        reader, writer = await asyncio.open_connection(peer.address, peer.port, limit=_LONGEST_MESSAGE)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise
        answer["silent"] = GONE if isinstance(error, ConnectionError) else UNREACHABLE
        return
    answer["silent"], asked = FROZEN, time.time()
    try:
        writer.write(_line(question))
        answer.update(json.loads(await reader.readline()), asked=asked, heard=time.time())
        del answer["silent"]
    except (OSError, ValueError):
        answer["silent"] = GONE
    finally:
        writer.close()


def _line(message: object) -> bytes:
    return f"{json.dumps(message)}\n".encode()
