"""A PMI-1 client: one line of `key=value` pairs for each message, on the launcher's socket."""

import atexit
import contextlib
import importlib.util
import os
import select
import socket
import sys

from lightning_envs.core import program, variables
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.errors import LaunchError, LaunchTimeout
from lightning_envs.core.launch import Launch
from lightning_envs.core.route import Route
from lightning_envs.launchers.base import Listen

_LONGEST_LINE = 8192
_WITHOUT_PMI = "Set MASTER_ADDR to rank 0's host and MASTER_PORT to a free port, so that PMI is not needed."


def is_ours_alone() -> bool:
    """The script's `MPI_Init` would use the socket while we wait on it."""
    return importlib.util.find_spec("mpi4py") is None


class Conversation:
    """It stays open until the exit, because the user's own `MPI_Init` needs the same socket."""

    def __init__(self, server: str, *, has_names: bool = False) -> None:
        """`server` names the launcher, for errors. With `has_names`, it keeps what a rank publishes."""
        self._server = server
        self._has_names = has_names
        self._pid = os.getpid()
        self._inherited = variables.integer(os.environ, "PMI_FD")
        self._interrupted = False
        self._broadcasts = 0
        deadline = Deadline.start()
        try:
            if self._inherited is not None:
                self._socket = socket.socket(fileno=os.dup(self._inherited))
                self.size = variables.required_integer(os.environ, "PMI_SIZE")
            else:
                host, _, port = os.environ["PMI_PORT"].strip().rpartition(":")
                self._socket = socket.create_connection((host, int(port)), deadline.left)
                self._ask(f"initack pmiid={variables.required_integer(os.environ, 'PMI_ID')}", deadline)
                self.size = int({**self._read(deadline), **self._read(deadline), **self._read(deadline)}["size"])
        except LaunchError:
            raise
        except (OSError, KeyError, ValueError, OverflowError) as error:
            raise LaunchError(
                f"{server}'s PMI socket is not open in this process ({error!r}); a wrapper may have closed it.\n"
                f"{_WITHOUT_PMI}"
            ) from None
        self._ask("init pmi_version=1 pmi_subversion=1", deadline)
        atexit.register(self._finalize)
        self.job_name = self._ask("get_my_kvsname", deadline)["kvsname"]

    def route_to_rank_zero(self, launch: Launch, route: Route, deadline: Deadline, listen: Listen) -> Route:
        announcement = None
        if launch.rank == 0:
            opened, names = listen(route)
            announcement = ",".join([str(opened), *names])
        self._broadcasts += 1
        pass_on = self._publish if self._has_names else self._broadcast
        port, *hosts = pass_on(f"lightning_envs_{self._broadcasts}", announcement, deadline).split(",")
        return Route(route.identity, tuple(hosts), "rank 0's host, from PMI", int(port))

    def _publish(self, key: str, value: str | None, deadline: Deadline) -> str:
        """Return the `value` of the one rank that gave it. That rank waits for no other."""
        # Jobs may share a name server.
        service = f"{key}_{self.job_name}"
        if value is not None:
            self._ask(f"publish_name service={service} port={value}", deadline)
            return value
        while not deadline.passed:
            if value := self._converse(f"lookup_name service={service}", Deadline(deadline.left + 1)).get("port"):
                return value
            deadline.pause(max(0.05, self.size / 1000))
        raise LaunchTimeout(
            f"Waited {deadline.seconds:g} s for rank 0 to leave its address with {self._server}.\n"
            "Check that rank 0 runs and gets there too, or raise LIGHTNING_ENVS_TIMEOUT."
        )

    def _broadcast(self, key: str, value: str | None, deadline: Deadline) -> str:
        """Return the `value` of the one rank that gave it. Every rank must take part."""
        if value is not None:
            self._ask(f"put kvsname={self.job_name} key={key} value={value}", deadline)
        self._ask("barrier_in", deadline)
        return self._ask(f"get kvsname={self.job_name} key={key}", deadline)["value"]

    def _ask(self, command: str, deadline: Deadline) -> dict[str, str]:
        if (reply := self._converse(command, deadline)).get("rc", "0") != "0":
            raise LaunchError(f"{self._server} refused {command!r}: {reply.get('msg')}.\n{_WITHOUT_PMI}")
        return reply

    def _converse(self, command: str, deadline: Deadline) -> dict[str, str]:
        self._interrupted = True
        try:
            self._socket.sendall(f"cmd={command}\n".encode())
            reply = self._read(deadline)
        except ConnectionError as error:
            raise LaunchError(f"{self._server} closed its PMI socket ({error}).\n{_WITHOUT_PMI}") from None
        self._interrupted = False
        return reply

    def _read(self, deadline: Deadline) -> dict[str, str]:
        # No buffer and no socket timeout: both would disturb an MPI library that shares the descriptor.
        readable = select.poll()
        readable.register(self._socket, select.POLLIN)
        line = b""
        while not line.endswith(b"\n"):
            if not readable.poll(deadline.left * 1000):
                raise LaunchTimeout(
                    f"Waited {deadline.seconds:g} s for the other ranks to reach {self._server}, which does not tell "
                    "who is missing.\nSet MASTER_ADDR to rank 0's host and MASTER_PORT to a free port to get their "
                    "numbers."
                )
            if not (byte := self._socket.recv(1)) or len(line) > _LONGEST_LINE:
                raise ConnectionError("no whole reply")
            line += byte
        return dict(pair.partition("=")[::2] for pair in line.decode(errors="replace").split())

    def _finalize(self) -> None:
        # Hydra kills the other ranks when one leaves without this, which is what a failure should do.
        if os.getpid() != self._pid or self._interrupted or program.failed():
            return
        with contextlib.suppress(OSError, LaunchError):
            if self._inherited is not None:
                mpi = sys.modules.get("mpi4py.MPI")
                # mpi4py finalizes after us, and `MPI_Finalize` closes the descriptor.
                if (mpi and mpi.Is_initialized()) or not os.path.sameopenfile(self._inherited, self._socket.fileno()):
                    return
            self._ask("finalize", Deadline(5))
