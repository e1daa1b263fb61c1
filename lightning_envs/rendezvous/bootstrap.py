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
from dataclasses import dataclass

from lightning_envs.core import variables
from lightning_envs.core.deadline import Background, Deadline
from lightning_envs.core.errors import LaunchError, LaunchTimeout
from lightning_envs.core.launch import Launch
from lightning_envs.rendezvous import addresses, progress, store
from lightning_envs.rendezvous.route import Route
from lightning_envs.rendezvous.store import Refused, StoreClient, Unreachable

_STATE = "state"
_FULL_SEARCH_SECONDS = 0.25


@dataclass
class Connection:
    client: StoreClient
    # Only one process can coordinate, even if two claim rank 0.
    coordinates: bool
    bootstrap_store: StoreClient | None = None
    # What rank 0 must tell the others before it fails.
    refusal: LaunchError | None = None

    def close_to_newcomers(self) -> None:
        """The next program in the same task must not take this store for its own."""
        if self.coordinates:
            self.client.put(_STATE, {"closed": True})
        self.bootstrap_store = None


def connect(launch: Launch, route: Route, deadline: Deadline) -> Connection:
    if launch.agent_store:
        return Connection(_Search(launch, route, lambda client: client).run(deadline), coordinates=launch.rank == 0)
    if launch.rank == 0:
        return _host(launch, route, deadline)
    bootstrap_store = _open_bootstrap(launch, route) if route.hosts_bootstrap else None
    if bootstrap_store is not None:
        bootstrap_store.put(_STATE, {"bootstrap": True})
    return Connection(_Search(launch, route, _enter).run(deadline), coordinates=False, bootstrap_store=bootstrap_store)


def watch_for_rival(
    route: Route, own: StoreClient, over: threading.Event, found: Callable[[StoreClient], None]
) -> None:
    """Look for a second rank 0 at the address where the others gather, if that is another host."""
    while not over.wait(0.5):
        if any(map(addresses.is_own, addresses.resolve(route.hosts[0]))):
            return
        with contextlib.suppress(Unreachable, RuntimeError):
            client = store.connect(route.hosts[0], own.store.port, own.prefix, patience=1)
            state = _read_state(client)
            if "open" in state and state != _read_state(own):
                found(client)
            if "open" in state:
                return


def _host(launch: Launch, route: Route, deadline: Deadline) -> Connection:
    bootstrap_store = _open_bootstrap(launch, route) if route.hosts_bootstrap else None
    client = route.opened or bootstrap_store
    if route.given_port and not route.opened:
        client = store.listen(route.given_port, route.prefix, launch.world_size) or bootstrap_store
        if client is None and not route.derived_ports:
            return _join_holder_of_port(route, route.given_port)
    client = client or store.listen(0, route.prefix, launch.world_size)
    if client is None:
        raise LaunchError(f"Rank 0 could not open any port on {socket.gethostname()}.\nCheck `ulimit -n`.")
    port = client.store.port
    client.put(_STATE, {"open": secrets.token_hex(8)})
    if bootstrap_store is not None and bootstrap_store.store.port != port:
        bootstrap_store.put(_STATE, {"port": port})
    if route.derived_ports and not route.hosts_bootstrap:
        distant = _Search(launch, route, _find_bootstrap).run(deadline)
        distant.put(_STATE, {"port": port, "host": distant.own_address})
        _read_state(distant)  # A write is only known to have arrived once a read has answered.
    refusal = _port_in_use(launch.main_port) if launch.main_port not in (None, port) else None
    return Connection(client, coordinates=True, bootstrap_store=bootstrap_store, refusal=refusal)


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
            return Connection(
                _enter(store.connect(addresses.LOOPBACK, port, route.prefix, patience=1)), coordinates=False
            )
        patience.pause(0.1)
    raise _port_in_use(port)


def _read_state(client: StoreClient) -> dict[str, object]:
    state = client.peek(_STATE)
    return state if isinstance(state, dict) else {}


class _OursButNotReady(Unreachable):
    """This is the launch's own store, so the other ports need no look."""


def _enter(client: StoreClient) -> StoreClient:
    state = _read_state(client)
    host, port = state.get("host", client.host), state.get("port")
    if isinstance(host, str) and variables.is_host(host) and isinstance(port, int) and 0 < port < 2**16:
        try:
            client = store.connect(host, port, client.prefix, patience=2)
        except Unreachable as error:
            raise _OursButNotReady(f"it points to rank 0 at {addresses.endpoint(host, port)}, where {error}") from None
        state = _read_state(client)
    if "open" in state:
        return client
    if "bootstrap" in state:
        raise _OursButNotReady("the bootstrap store is open, but rank 0 has not reported to it")
    if "closed" in state:
        raise Unreachable("the rendezvous was over before this process came; another process may have its rank")
    raise Unreachable("another job's store answered")


def _find_bootstrap(client: StoreClient) -> StoreClient:
    if "bootstrap" not in _read_state(client):
        raise Unreachable("another job's store answered")
    return client


class _Search:
    """Try the route's hosts and ports until `accept` returns a client."""

    def __init__(self, launch: Launch, route: Route, accept: Callable[[StoreClient], StoreClient]) -> None:
        self._launch = launch
        self._route = route
        self._accept = accept
        self._hosts = list(dict.fromkeys(route.hosts))
        self._given_up = False
        self._last_seen = f"at {addresses.endpoint(route.hosts[0], route.ports[0])}, nothing answered"

    def run(self, deadline: Deadline) -> StoreClient:
        searching = Background(lambda: self._search(deadline))
        try:
            progress.wait(searching, deadline, self._launch, lambda: f"rank 0: {self._last_seen}")
        finally:
            self._given_up = True
            finished = searching.wait(0.2)
        if finished and (client := searching.result()) is not None:
            return client
        missing = "rank 0" if self._launch.rank else "the bootstrap store"
        raise LaunchTimeout(
            f"Rank {self._launch.rank} on {socket.gethostname()} could not reach {missing} within "
            f"{deadline.seconds:g} s: {self._last_seen}.\nThe address is {self._route.source}. Check that {missing} "
            "started there and that the port is open, or raise LIGHTNING_ENVS_TIMEOUT."
        )

    def _search(self, deadline: Deadline) -> StoreClient | None:
        # Thousands of ranks must not flood a host that is still starting.
        longest_pause = max(0.01, self._launch.world_size / 4000)
        next_full_search = _FULL_SEARCH_SECONDS
        while not self._given_up:
            full = deadline.elapsed >= next_full_search
            try:
                # A store that thousands of ranks reach at once answers late, and giving up would add to its queue.
                return self._try_all(full, patience=min(1 + deadline.elapsed / 4, 15) + self._launch.world_size / 200)
            except Refused:
                deadline.pause(longest_pause)
            except Unreachable:
                deadline.pause(10 * longest_pause)
            if full:
                next_full_search = deadline.elapsed + _FULL_SEARCH_SECONDS + 10 * longest_pause
            if deadline.passed:
                break
        return None

    def _try_all(self, full: bool, patience: float) -> StoreClient:
        """Nearly always the first port is the one, so a refusal there ends all but the full searches."""
        first_failure = None
        for port in self._route.ports:
            for host in self._hosts:
                try:
                    return self._try(host, port, patience)
                except Unreachable as failure:
                    ours = isinstance(failure, _OursButNotReady)
                    if first_failure is None or ours:
                        first_failure = failure
                        self._last_seen = f"at {addresses.endpoint(host, port)}, {failure}"
                    if ours or self._given_up or (isinstance(first_failure, Refused) and not full):
                        raise
        raise first_failure or Unreachable()

    def _try(self, host: str, port: int, patience: float) -> StoreClient:
        if "SLURM_JOB_ID" in os.environ and not self._launch.main_address and not addresses.resolve(host):
            host = addresses.slurm_node_address(host) or host
        try:
            return self._accept(store.connect(host, port, self._route.prefix, patience))
        except LaunchError:
            raise
        except RuntimeError:
            raise Unreachable("the connection was lost") from None
