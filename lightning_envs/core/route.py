"""Where a launch's ranks look for rank 0."""

import hashlib
import struct
from dataclasses import dataclass, replace

from lightning_envs.core import files
from lightning_envs.core.launch import Launch

LOOPBACK = "127.0.0.1"
# Below Linux's ephemeral range, and below the 29400 and 29500 that torch and Bagua default to.
_PORTS = range(20000, 29000)
_CANDIDATES = struct.Struct(">6I")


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

    @property
    def prefix(self) -> str:
        return f"lightning_envs/{files.digest(self.identity)}/"

    @property
    def ports(self) -> tuple[int, ...]:
        return (self.given_port, *self.derived_ports) if self.given_port else self.derived_ports

    def with_derived_ports(self, launch: Launch) -> "Route":
        """Meet at ports that every rank can work out, on loopback if that is enough."""
        route = replace(self, derived_ports=derive_ports(self.identity), hosts_bootstrap=launch.rank == 0)
        if launch.on_one_host and not route.hosts:
            return replace(route, hosts=(LOOPBACK,), source="loopback, since all ranks share one host")
        return route


def derive_ports(identity: str) -> tuple[int, ...]:
    seed = hashlib.sha256(identity.encode(errors="replace")).digest()
    return tuple([_PORTS[number % len(_PORTS)] for number in _CANDIDATES.unpack_from(seed)])
