"""The rendezvous: held once in each process, when something first needs the other ranks."""

import atexit
import contextlib
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from lightning_envs.core import gpus, variables
from lightning_envs.core.deadline import Background, Deadline, timeout_seconds
from lightning_envs.core.errors import LaunchError, LaunchTimeout
from lightning_envs.core.launch import Launch
from lightning_envs.launchers import detection
from lightning_envs.launchers.hostlist import compress_hosts
from lightning_envs.rendezvous import addresses, bootstrap, layout, route
from lightning_envs.rendezvous.coordinator import Coordinator
from lightning_envs.rendezvous.exchange import Post, Question
from lightning_envs.rendezvous.participant import Participant
from lightning_envs.rendezvous.store import StoreClient
from lightning_envs.runs import handover, identity

T = TypeVar("T")

# How long a failed process lingers at exit, to tell ranks that have not come yet.
_LINGER_SECONDS = 10.0


class Rendezvous:
    """After `complete`, `launch` has no unknown fields."""

    def __init__(self, launch: Launch, deadline: Deadline) -> None:
        self.launch = launch
        self.route = route.find(launch, deadline)
        self._connection = bootstrap.connect(launch, self.route, deadline)
        self.client = self._connection.client
        self._party = (
            Coordinator(launch, self.client) if self._connection.coordinates else Participant(launch, self.client)
        )
        self._pid = os.getpid()
        self._turn = threading.Lock()
        self._hosts = list(self.route.hosts_by_rank)
        self.failure: BaseException | None = None
        # Unique to this rendezvous, and the same on all its ranks.
        self.nonce = ""
        self.run_id = ""
        self.place_among_sharers = 0

    def ask(self, topic: str, data: object, answer: Callable[[list[Post]], list[Any]], deadline: Deadline) -> Any:
        """Send `data` to rank 0, where `answer` turns all ranks' posts into one answer for each."""
        if os.getpid() != self._pid:
            raise LaunchError(
                f"A worker process reached {topic}, which only the ranks themselves can take part in.\n"
                "Make that call before the workers start."
            )
        with self._turn:
            if self.failure is not None:
                raise LaunchError(f"The ranks cannot meet again after this: {self.failure}")
            try:
                if self._connection.refusal is not None:
                    raise self._connection.refusal
                return self._party.ask(Question(topic, data, answer, self._locate), deadline)
            except BaseException as error:
                self.failure = error
                raise

    def complete(self, deadline: Deadline) -> None:
        launch = self.launch
        report = layout.Report(
            launch.local_rank,
            launch.local_world_size,
            launch.node_rank,
            launch.node_name,
            self.client.host,
            self.client.own_address,
            gpus.visibility(os.environ),
            identity.override() or handover.known_run_id(launch) or identity.recall(),
        )
        with self._watching_for_rival():
            welcome = self.ask("the rendezvous", report, self._welcome, deadline)
        self.nonce, self.run_id, address, peer, num_nodes, even, *seat = welcome
        node_rank, local_size, self.place_among_sharers = seat
        if not identity.is_valid(self.run_id):
            raise LaunchError(f"Rank 0 sent the run id {self.run_id!r}, which is not safe in a path.")
        self._connection.bootstrap_store = None
        self.launch = replace(
            launch,
            local_world_size=local_size,
            node_rank=node_rank,
            num_nodes=num_nodes,
            even=even,
            main_address=address,
            main_port=self.client.store.port,
        )
        if launch.local_rank == 0:
            identity.keep(self.run_id)
        if peer is not None:
            _point_gloo_towards(peer)

    def report_failure(self, error: BaseException, deadline: Deadline) -> None:
        # A participant whose question failed has heard from the coordinator, or has told it.
        if os.getpid() == self._pid and (self.failure is None or isinstance(self._party, Coordinator)):
            self._party.report_failure(error, deadline)

    def _welcome(self, posts: list[Post]) -> list[Any]:
        self._connection.close_to_newcomers()
        reports = layout.read_reports(posts)
        seats = layout.seats(posts, reports)
        self._hosts = [post.host for post in posts]
        distant = [report for report, host in zip(reports, self._hosts, strict=True) if host != self._hosts[0]]
        address = self.launch.main_address or (distant[0].via if distant else self.route.hosts[0])
        routable = (report.address for report in reports if not addresses.is_loopback(report.address))
        peer = next(routable, None) if distant else None
        run_id = identity.choose(next((r.remembered_run_id for r in reports if r.remembered_run_id), None))
        num_nodes = len({seat.node_rank for seat in seats})
        even = len({seat.local_size for seat in seats}) == 1
        nonce = secrets.token_hex(8)
        return [[nonce, run_id, address, peer, num_nodes, even, *seat] for seat in seats]

    def _locate(self, missing: list[int], posts: list[Post]) -> str:
        if len(self._hosts) == self.launch.world_size:
            hosts = compress_hosts(self._hosts[rank] for rank in missing)
        else:
            hosts = layout.hosts_of_missing(posts, self.launch.hostlist)
        where = f" (on {hosts})" if hosts else ""
        if self.nonce:
            return where
        where += f", held at {addresses.endpoint(self.route.hosts[0], self.client.store.port)}"
        if (given := self.launch.main_address) is None:
            return where
        resolving = Background(lambda: addresses.resolve(given))
        if not (found := resolving.result() if resolving.wait(0.2) else []):
            return f"{where}; MASTER_ADDR={given} does not resolve"
        if not any(map(addresses.is_own, found)):
            return f"{where}; MASTER_ADDR={given} is not the host of rank 0"
        if given in ("localhost", *found) and addresses.is_loopback(found[0]) and not self.launch.on_one_host:
            return f"{where}; other hosts cannot reach MASTER_ADDR={given}"
        return where

    @contextlib.contextmanager
    def _watching_for_rival(self) -> Iterator[None]:
        coordinator = self._party
        if not isinstance(coordinator, Coordinator) or self.launch.launcher != "preset" or self.launch.has_siblings:
            yield
            return

        def found(client: StoreClient) -> None:
            error = LaunchError(
                f"Two processes claim rank 0, here and on {client.host}.\nGive each process its own RANK."
            )
            Participant(self.launch, client).report_failure(error, Deadline(1))
            coordinator.interruption = error

        over = threading.Event()
        Background(lambda: bootstrap.watch_for_rival(self.route, self.client, over, found))
        try:
            yield
        finally:
            over.set()


def _point_gloo_towards(peer: str) -> None:
    if variables.text(os.environ, "GLOO_SOCKET_IFNAME") or not addresses.own_name_is_loopback():
        return
    # On the peer's own host the route is loopback, but the address is still that of the right interface.
    if interface := addresses.interface_towards(peer):
        os.environ["GLOO_SOCKET_IFNAME"] = interface


_rendezvous: dict[tuple[object, ...], Rendezvous] = {}
_unreported: tuple[Launch, LaunchError, int] | None = None


def _key(launch: Launch) -> tuple[object, ...]:
    # The port is left out where it may be our own export, or a user's later one.
    port = launch.main_port if launch.identity == launch.launcher else None
    return launch.launcher, launch.identity, launch.rank, launch.world_size, port


def held(launch: Launch) -> Rendezvous | None:
    rendezvous = _rendezvous.get(_key(launch))
    return rendezvous if rendezvous is not None and rendezvous.nonce else None


def meet(launch: Launch, deadline: Deadline) -> Rendezvous:
    """Return the launch's rendezvous, holding it first if need be."""
    global _unreported
    if (rendezvous := held(launch)) is None:
        if launch.provisional:
            raise LaunchError(
                "NODE_RANK is set, so the number of ranks is not known until the Trainer starts them.\n"
                "Make this call later, or set RANK to the node's index and WORLD_SIZE to the number of nodes instead."
            )
        with telling_the_others(launch, only_if_present=True):
            rendezvous = _rendezvous[_key(launch)] = _rendezvous.get(_key(launch)) or Rendezvous(launch, deadline)
            rendezvous.complete(deadline)
    _unreported = None
    return rendezvous


def detect_for_all(detect: Callable[[], T]) -> T:
    """Call `detect`. If one bad setting is all that makes it fail, the other ranks can still be told."""
    try:
        return detect()
    except LaunchError:
        launch = detection.NO_LAUNCHER
        with contextlib.suppress(LaunchError):
            launch = detection.detect({**os.environ, "MASTER_ADDR": "", "MASTER_PORT": "", "LIGHTNING_ENVS": ""})
        with telling_the_others(launch):
            raise


@contextlib.contextmanager
def telling_the_others(launch: Launch, *, only_if_present: bool = False) -> Iterator[None]:
    """Pass a `LaunchError` on to the other ranks, at exit: until then the script may catch it and carry on."""
    global _unreported
    try:
        yield
    except LaunchError as error:
        nobody_to_tell = isinstance(error, LaunchTimeout) or (only_if_present and _key(launch) not in _rendezvous)
        if launch.world_size > 1 and not nobody_to_tell:
            _unreported = launch, error, os.getpid()
            # Registered anew, to run before the exit handlers that close PMI and MPI.
            atexit.unregister(_report_failure)
            atexit.register(_report_failure)
        raise


def _report_failure() -> None:
    if _unreported is None or _unreported[2] != os.getpid():
        return
    launch, error, _ = _unreported
    with contextlib.suppress(RuntimeError, KeyboardInterrupt):
        deadline = Deadline(_LINGER_SECONDS)
        with contextlib.suppress(LaunchError):
            deadline = Deadline(min(_LINGER_SECONDS, timeout_seconds()))
        rendezvous = _rendezvous.get(_key(launch)) or Rendezvous(launch, deadline)
        rendezvous.report_failure(error, deadline)
