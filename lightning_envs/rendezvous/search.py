"""Look for a store along a route, until the deadline."""

import socket
from collections.abc import Callable

from lightning_envs.core.deadline import Background, Deadline
from lightning_envs.core.errors import LaunchError, LaunchTimeout
from lightning_envs.core.launch import Launch
from lightning_envs.core.route import Route
from lightning_envs.rendezvous import addresses, gathering, progress, store
from lightning_envs.rendezvous.gathering import Channel, Delegate
from lightning_envs.rendezvous.store import Place, Refused, StoreClient, Unreachable
from lightning_envs.schedulers.base import Scheduler

_FULL_SEARCH_SECONDS = 0.25


class NotReady(Unreachable):
    """This is the launch's own store, so the other ports need no look."""


class Search:
    """Try the route's hosts and ports until `accept` returns a client."""

    def __init__(
        self, launch: Launch, route: Route, scheduler: Scheduler, accept: Callable[[StoreClient], StoreClient]
    ) -> None:
        self._launch = launch
        self._route = route
        self._scheduler = scheduler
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
                    ours = isinstance(failure, NotReady)
                    if first_failure is None or ours:
                        first_failure = failure
                        self._last_seen = f"at {addresses.endpoint(host, port)}, {failure}"
                    if ours or self._given_up or (isinstance(first_failure, Refused) and not full):
                        raise
        raise first_failure or Unreachable()

    def _try(self, host: str, port: int, patience: float) -> StoreClient:
        if self._scheduler.name and not self._launch.main_address and not addresses.resolve(host):
            host = self._scheduler._address_of(host) or host
        try:
            return self._accept(store.connect(host, port, self._route.prefix, patience))
        except LaunchError:
            raise
        except RuntimeError:
            raise Unreachable("the connection was lost") from None


def search_together(
    launch: Launch, route: Route, search: Callable[[], StoreClient], deadline: Deadline
) -> tuple[StoreClient, Delegate | Channel]:
    """One rank of this host calls `search`, and tells the others where the store is."""
    # Rank 0 does not gather, so its neighbours would wait for it in vain.
    is_beside_rank_zero = launch.node_rank == 0 or launch.rank == launch.local_rank
    if is_beside_rank_zero or not gathering.is_worthwhile(launch):
        return search(), Delegate()
    name = route.identity, route.hosts, route.ports, launch.node_rank
    party = gathering.arrive(name, launch.local_world_size or 1)
    if isinstance(party, Channel):
        # Only a rank that has searched can say why rank 0 is not found.
        patience = min(deadline.left / 2, progress.INTERVAL_SECONDS if progress.speaks(launch) else deadline.left)
        if isinstance(found := party.receive(patience), list):
            return StoreClient(Place(*found[0]), found[1]), party
        party.close()
        return search(), Delegate()
    try:
        client = search()
    except BaseException:
        party.close()
        raise
    party.admit([client.place, client.prefix], deadline.left)
    return client, party
