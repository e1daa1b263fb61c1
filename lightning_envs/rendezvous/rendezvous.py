"""The rendezvous: held once in each process, when something first needs the other ranks."""

import contextlib
import math
import os
import secrets
import threading
from collections.abc import Callable, Iterator
from typing import Any

from lightning_envs.core import settings, variables
from lightning_envs.core.deadline import Background, Deadline
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.launchers.base import Launcher
from lightning_envs.launchers.hostlist import compress_hosts
from lightning_envs.rendezvous import addresses, bootstrap, gathering, layout
from lightning_envs.rendezvous.coordinator import Coordinator
from lightning_envs.rendezvous.exchange import Post, Question
from lightning_envs.rendezvous.gathering import Channel, Delegate
from lightning_envs.rendezvous.participant import Participant, refuse_followers
from lightning_envs.rendezvous.store import StoreClient
from lightning_envs.schedulers.base import Scheduler


class Rendezvous:
    """After `complete`, `launch` has no unknown fields."""

    def __init__(self, launch: Launch, launcher: Launcher, scheduler: Scheduler, deadline: Deadline) -> None:
        self.launch = launch
        self._launcher = launcher
        self._connection = bootstrap.connect(launch, launcher, scheduler, deadline)
        self.route, self.client = self._connection.route, self._connection.client
        self._role = (
            Coordinator(launch, self.client)
            if self._connection.coordinates
            else Participant(launch, self.client, self._gather_for_exchange)
        )
        self._pid = os.getpid()
        self._turn = threading.Lock()
        self._hosts = list(self.route.hosts_by_rank)
        self.failure: BaseException | None = None
        # Unique to this rendezvous, and the same on all its ranks.
        self.nonce = ""
        self.run_id = ""
        self.groups_formed = 0
        # The ranks that gather with this one, itself included.
        self.neighbours = [launch.rank]
        self._exchanges = 0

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
                return self._role.ask(Question(topic, data, answer, self._locate), deadline)
            except BaseException as error:
                self.failure = error
                raise

    def complete(
        self, known_run_id: str | None, choose_run_id: Callable[[str | None], str], deadline: Deadline
    ) -> None:
        """Wait for all ranks. Rank 0 calls `choose_run_id` with the first id that any rank knows."""
        launch = self.launch
        report = layout.Report(
            launch.local_rank,
            launch.local_world_size,
            launch.node_rank,
            launch.node_name,
            self.client.place.host,
            self.client.place.own_address,
            known_run_id,
            gathering.namespace() if launch.rank and gathering.is_worthwhile(launch) else None,
        )
        may_have_rival = self._connection.coordinates and self._launcher._ranks_by_hand and not launch.has_siblings
        with self._watching_for_rival() if may_have_rival else contextlib.nullcontext():
            welcome = self.ask("the rendezvous", report, lambda posts: self._welcome(posts, choose_run_id), deadline)
        self.nonce, self.run_id, address, peer, num_nodes, even, node_rank, local_size, self.neighbours = welcome
        if not settings.is_run_id(self.run_id):
            raise LaunchError(f"Rank 0 sent the run id {self.run_id!r}, which is not safe in a path.")
        self._connection.bootstrap_store = None
        self.launch = launch._replace(
            local_world_size=local_size,
            node_rank=node_rank,
            num_nodes=num_nodes,
            even=even,
            main_address=address,
            main_port=self.client.place.port,
        )
        if peer is not None:
            _point_gloo_towards(peer)

    def gather(self, occasion: str, seconds: float = math.inf) -> Delegate | Channel:
        """All ranks call this, once for each occasion."""
        return gathering.gather(f"{self.nonce}/{self.neighbours[0]}/{occasion}", len(self.neighbours), seconds)

    def report_failure(self, error: BaseException, deadline: Deadline) -> None:
        # A participant whose question failed has heard from the coordinator, or has told it.
        if os.getpid() == self._pid and (self.failure is None or isinstance(self._role, Coordinator)):
            if (party := self._connection.party) is not None:
                refuse_followers(self.launch, party, error)
            self._role.report_failure(error, deadline)

    def _gather_for_exchange(self, deadline: Deadline) -> Delegate | Channel:
        party, self._connection.party = self._connection.party, None
        self._exchanges += 1
        return party or self.gather(str(self._exchanges), deadline.left)

    def _welcome(self, posts: list[Post], choose_run_id: Callable[[str | None], str]) -> list[Any]:
        self._connection.close_to_newcomers()
        reports = layout.read_reports(posts)
        seats = layout.seats(posts, reports)
        self._hosts = [post.host for post in posts]
        distant = [report for report, host in zip(reports, self._hosts, strict=True) if host != self._hosts[0]]
        address = self.launch.main_address or (distant[0].via if distant else self.route.hosts[0])
        routable = (report.address for report in reports if not addresses.is_loopback(report.address))
        peer = next(routable, None) if distant else None
        run_id = choose_run_id(next((r.remembered_run_id for r in reports if r.remembered_run_id), None))
        num_nodes = len({seat.node_rank for seat in seats})
        even = len({seat.local_size for seat in seats}) == 1
        nonce = secrets.token_hex(8)
        places = zip(seats, layout.neighbours(reports, seats), strict=True)
        return [[nonce, run_id, address, peer, num_nodes, even, *seat, neighbours] for seat, neighbours in places]

    def _locate(self, missing: list[int], posts: list[Post]) -> str:
        if len(self._hosts) == self.launch.world_size:
            hosts = compress_hosts(self._hosts[rank] for rank in missing)
        else:
            hosts = layout.hosts_of_missing(posts, self.launch.hostlist)
        where = f" (on {hosts})" if hosts else ""
        if self.nonce:
            return where
        where += f", held at {addresses.endpoint(self.route.hosts[0], self.client.place.port)}"
        if (given := self.launch.main_address) is None:
            return where
        resolving = Background(lambda: addresses.resolve(given))
        if not (found := resolving.result() if resolving.wait(0.2) else []):
            return f"{where}; {self.route.source}={given} does not resolve"
        if not any(map(addresses.is_own, found)):
            return f"{where}; {self.route.source}={given} is not the host of rank 0"
        if given in ("localhost", *found) and addresses.is_loopback(found[0]) and not self.launch.on_one_host:
            return f"{where}; other hosts cannot reach {self.route.source}={given}"
        return where

    @contextlib.contextmanager
    def _watching_for_rival(self) -> Iterator[None]:
        coordinator = self._role
        assert isinstance(coordinator, Coordinator)

        def found(client: StoreClient) -> None:
            error = LaunchError(
                f"Two processes claim rank 0, here and on {client.place.host}.\nGive each process its own RANK."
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
