"""Where each launcher's ranks look for rank 0."""

import hashlib
import itertools
import socket
from dataclasses import dataclass, replace

from lightning_envs.core import files, variables
from lightning_envs.core.deadline import Background, Deadline
from lightning_envs.core.errors import LaunchError, LaunchTimeout
from lightning_envs.core.launch import Launch
from lightning_envs.launchers import hostlist, pmi, pmix
from lightning_envs.rendezvous import addresses, store

# Below Linux's ephemeral range, and below the 29400 and 29500 that torch and Bagua default to.
_PORTS = range(20000, 29000)
_CANDIDATES = 6
_broadcasts = itertools.count()


@dataclass(frozen=True)
class Route:
    identity: str
    hosts: tuple[str, ...]
    # How the hosts were found, for errors and for `doctor`.
    source: str
    # The port that was set for rank 0's store, and the ports that every rank can work out for itself.
    given_port: int | None = None
    derived_ports: tuple[int, ...] = ()
    # This process runs where the others look first, and opens a store there even if it is not rank 0.
    hosts_bootstrap: bool = False
    # Each rank's host, on rank 0 and where the launcher tells.
    hosts_by_rank: tuple[str, ...] = ()
    # A store that rank 0 had to open before it could tell the others.
    opened: store.StoreClient | None = None

    @property
    def prefix(self) -> str:
        return f"lightning_envs/{files.digest(self.identity)}/"

    @property
    def ports(self) -> tuple[int, ...]:
        return (self.given_port, *self.derived_ports) if self.given_port else self.derived_ports


def derive_ports(identity: str) -> tuple[int, ...]:
    seed = hashlib.sha256(identity.encode(errors="replace")).digest()
    return tuple(_PORTS[int.from_bytes(seed[4 * i : 4 * i + 4], "big") % len(_PORTS)] for i in range(_CANDIDATES))


def find(launch: Launch, deadline: Deadline) -> Route:
    given = Route(
        launch.identity, (launch.main_address,) if launch.main_address else (), "MASTER_ADDR", launch.main_port
    )
    if launch.world_size == 1:
        return given if given.hosts else replace(given, hosts=(addresses.LOOPBACK,), source="a single process")
    ask = {"slurm": _slurm, "openmpi": _openmpi, "mpich": _mpich}.get(launch.launcher or "")
    route = (ask(launch, given, deadline) if ask and not launch.has_siblings else None) or given
    if not (route.hosts and route.ports):
        raise LaunchError(
            f"The {launch.launcher} launcher did not tell where rank 0 runs.\n"
            "Set MASTER_ADDR to its host and MASTER_PORT to a free port, for every rank (with mpirun, by `-x`)."
        )
    return route


def _bootstrap_storeed(launch: Launch, given: Route) -> Route:
    """Meet at derived ports, on loopback if that is enough."""
    route = replace(given, derived_ports=derive_ports(given.identity), hosts_bootstrap=launch.rank == 0)
    if launch.on_one_host and not route.hosts:
        return replace(route, hosts=(addresses.LOOPBACK,), source="loopback, since all ranks share one host")
    return route


def _slurm(launch: Launch, given: Route, deadline: Deadline) -> Route:
    route = _bootstrap_storeed(launch, given)
    if route.hosts or launch.hostlist is None:
        return route
    # The step's first node always runs a task, though not always rank 0.
    first = hostlist.first_host(launch.hostlist)
    on_first = launch.node_name == first if launch.node_name else launch.node_rank == 0
    return replace(
        route, hosts=(first,), source="the first node of the step", hosts_bootstrap=on_first and launch.local_rank == 0
    )


def _openmpi(launch: Launch, given: Route, deadline: Deadline) -> Route:
    route = _bootstrap_storeed(launch, given)
    if launch.on_one_host:
        return route

    # Asked even beside MASTER_ADDR, which mpirun passes only to the ranks on its own host.
    def ask() -> Route:
        if hosts := pmix.hosts_by_rank(launch.world_size if launch.rank == 0 else 1):
            source = route.source if route.hosts else "rank 0's host, from PMIx"
            return replace(route, hosts=(*route.hosts, hosts[0]), source=source, hosts_by_rank=tuple(hosts))
        if not route.hosts and (host := pmix.first_host_through_mpi()):
            return replace(route, hosts=(host,), source="rank 0's host, from an MPI broadcast")
        return route

    asking = Background(ask)
    if not asking.wait(deadline.left):
        raise LaunchTimeout(
            f"Open MPI did not tell rank 0's host within {deadline.seconds:g} s; a rank may not have started.\n"
            "Launch with `-x MASTER_ADDR=HOST`, naming the host of rank 0, to learn which."
        )
    return asking.result()


def _mpich(launch: Launch, given: Route, deadline: Deadline) -> Route | None:
    # Hydra passes every variable to every rank, so all ranks take the same branch.
    if given.hosts and given.given_port:
        return None
    hydra = pmi.conversation()
    route = _bootstrap_storeed(launch, replace(given, identity=f"mpich/{hydra.job_name}"))
    if route.hosts:
        return route
    opened = announcement = None
    if launch.rank == 0:
        opened = store.listen(route.given_port or 0, route.prefix, launch.world_size)
        opened = opened or store.listen(0, route.prefix, launch.world_size)
        names = [socket.gethostname(), *addresses.own_addresses()[:8]]
        announcement = ",".join([str(opened.store.port if opened else 0), *filter(variables.is_host, names)])
    port, *hosts = hydra.broadcast(f"lightning_envs_{next(_broadcasts)}", announcement, deadline).split(",")
    return Route(route.identity, tuple(hosts), "rank 0's host, from PMI", int(port), opened=opened)
