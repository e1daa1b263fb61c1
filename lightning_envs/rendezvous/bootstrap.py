"""Open rank 0's store, or find it.

One key of every store of ours says whether the rendezvous is held there or is over. Where rank 0 is not at the place
where the others look, a bootstrap store there redirects them.
"""

import contextlib
import os
import secrets
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

from lightning_envs.core import variables
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.core.route import LOOPBACK, Route
from lightning_envs.launchers.base import Launcher, Listen
from lightning_envs.rendezvous import addresses, store
from lightning_envs.rendezvous.gathering import Channel, Delegate
from lightning_envs.rendezvous.search import NotReady, Search, search_together
from lightning_envs.rendezvous.store import StoreClient, Unreachable
from lightning_envs.schedulers.base import Scheduler

_STATE = "state"


@dataclass
class Connection:
    route: Route
    client: StoreClient
    # Only one process can coordinate, even if two claim rank 0.
    coordinates: bool
    bootstrap_store: StoreClient | None = None
    # What rank 0 must tell the others before it fails.
    refusal: LaunchError | None = None
    # The ranks of this host that have found the store together, and go on to the rendezvous so.
    party: Delegate | Channel | None = None

    def close_to_newcomers(self) -> None:
        """The next program in the same task must not take this store for its own."""
        if self.coordinates:
            self.client.put(_STATE, {"closed": True})
        self.bootstrap_store = None


def connect(launch: Launch, launcher: Launcher, scheduler: Scheduler, deadline: Deadline) -> Connection:
    opened: list[StoreClient] = []

    def listen(route: Route) -> tuple[int, list[str]]:
        opened.append(store.listen(route.given_port or 0, route.prefix, launch.world_size) or _open_any(launch, route))
        names = [socket.gethostname(), *addresses.own_addresses()[:8]]
        return opened[0].place.port, list(filter(variables.is_host, names))

    route = find_route(launch, launcher, deadline, listen)

    def search(accept: Callable[[StoreClient], StoreClient]) -> StoreClient:
        return Search(launch, route, scheduler, accept).run(deadline)

    if launch.agent_store:
        client, party = search_together(launch, route, lambda: search(lambda client: client), deadline)
        return Connection(route, client, coordinates=launch.rank == 0, party=party)
    if launch.rank == 0:
        return _host(launch, route, opened[0] if opened else None, lambda: search(_find_bootstrap))
    bootstrap_store = _open_bootstrap(launch, route) if route.hosts_bootstrap else None
    if bootstrap_store is not None:
        bootstrap_store.put(_STATE, {"bootstrap": True})
    client, party = search_together(launch, route, lambda: search(_enter), deadline)
    return Connection(route, client, coordinates=False, bootstrap_store=bootstrap_store, party=party)


def find_route(launch: Launch, launcher: Launcher, deadline: Deadline, listen: Listen) -> Route:
    address = launch.main_address
    is_users = not address or address in os.environ.get("MASTER_ADDR", "")
    source = "MASTER_ADDR" if is_users else f"{launch.launcher}'s main_address"
    route = Route(f"{launch.launcher}/{launch.identity}", (address,) if address else (), source, launch.main_port)
    if launch.world_size == 1:
        return route if route.hosts else replace(route, hosts=(LOOPBACK,), source="a single process")
    if not launch.has_siblings:
        route = launcher._route(launch, route, deadline, listen)
    if route.hosts and not route.ports:
        raise LaunchError(
            f"The {launch.launcher} launcher told neither a port nor what sets this launch apart from others.\n"
            "Set MASTER_PORT to a free port, for every rank."
        )
    if not route.hosts:
        raise LaunchError(
            f"The {launch.launcher} launcher did not tell where rank 0 runs.\n"
            "Set MASTER_ADDR to its host and MASTER_PORT to a free port, for every rank (with mpirun, by `-x`)."
        )
    return route


def watch_for_rival(
    route: Route, own: StoreClient, over: threading.Event, found: Callable[[StoreClient], None]
) -> None:
    """Look for a second rank 0 at the address where the others gather, if that is another host."""
    while not over.wait(0.5):
        if any(map(addresses.is_own, addresses.resolve(route.hosts[0]))):
            return
        with contextlib.suppress(Unreachable, RuntimeError):
            client = store.connect(route.hosts[0], own.place.port, own.prefix, patience=1)
            state = _read_state(client)
            if "open" in state and state != _read_state(own):
                found(client)
            if "open" in state:
                return


def _host(
    launch: Launch, route: Route, opened: StoreClient | None, find_bootstrap: Callable[[], StoreClient]
) -> Connection:
    bootstrap_store = _open_bootstrap(launch, route) if route.hosts_bootstrap else None
    client = opened or bootstrap_store
    if route.given_port and not opened:
        client = store.listen(route.given_port, route.prefix, launch.world_size) or bootstrap_store
        if client is None and not route.derived_ports:
            return _join_holder_of_port(route, route.given_port)
    client = client or _open_any(launch, route)
    port = client.place.port
    client.put(_STATE, {"open": secrets.token_hex(8)})
    if bootstrap_store is not None and bootstrap_store.place.port != port:
        bootstrap_store.put(_STATE, {"port": port})
    if route.derived_ports and not route.hosts_bootstrap:
        distant = find_bootstrap()
        distant.put(_STATE, {"port": port, "host": distant.place.own_address})
        _read_state(distant)  # A write is only known to have arrived once a read has answered.
    refusal = _port_in_use(launch.main_port) if launch.main_port not in (None, port) else None
    return Connection(route, client, coordinates=True, bootstrap_store=bootstrap_store, refusal=refusal)


def _open_any(launch: Launch, route: Route) -> StoreClient:
    if (client := store.listen(0, route.prefix, launch.world_size)) is None:
        raise LaunchError(f"Rank 0 could not open any port on {socket.gethostname()}.\nCheck `ulimit -n`.")
    return client


def _open_bootstrap(launch: Launch, route: Route) -> StoreClient:
    for port in route.derived_ports:
        if (client := store.listen(port, route.prefix, launch.world_size)) is not None:
            return client
    raise LaunchError(
        f"The ports {', '.join(map(str, route.derived_ports))} are all in use on {socket.gethostname()}.\n"
        "Launch again, which gives other ports."
    )


def _port_in_use(port: int | None) -> LaunchError:
    return LaunchError(
        f"MASTER_PORT={port} is already in use on {socket.gethostname()}, where rank 0 must listen.\n"
        "Choose another port. Under srun and mpirun, unset it and a free one is found."
    )


def _join_holder_of_port(route: Route, port: int) -> Connection:
    """If another rank 0 of this launch holds the port, report to it, so that all ranks learn of the duplicate."""
    patience = Deadline(0.5)
    while not patience.passed:
        with contextlib.suppress(Unreachable):
            return Connection(route, _enter(store.connect(LOOPBACK, port, route.prefix, patience=1)), coordinates=False)
        patience.pause(0.1)
    raise _port_in_use(port)


def _read_state(client: StoreClient) -> dict[str, object]:
    state = client.peek(_STATE)
    return state if isinstance(state, dict) else {}


def _enter(client: StoreClient) -> StoreClient:
    state = _read_state(client)
    host, port = state.get("host", client.place.host), state.get("port")
    if isinstance(host, str) and variables.is_host(host) and isinstance(port, int) and 0 < port < 2**16:
        try:
            client = store.connect(host, port, client.prefix, patience=2)
        except Unreachable as error:
            raise NotReady(f"it points to rank 0 at {addresses.endpoint(host, port)}, where {error}") from None
        state = _read_state(client)
    if "open" in state:
        return client
    if "bootstrap" in state:
        raise NotReady("the bootstrap store is open, but rank 0 has not reported to it")
    if "closed" in state:
        raise Unreachable("the rendezvous was over before this process came; another process may have its rank")
    raise Unreachable("another job's store answered")


def _find_bootstrap(client: StoreClient) -> StoreClient:
    if "bootstrap" not in _read_state(client):
        raise Unreachable("another job's store answered")
    return client
