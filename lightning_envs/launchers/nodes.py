"""What the platforms have in common that start one process a node."""

import json
from typing import Any

from lightning_envs.core import variables
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ


def describe(environ: Environ, rank: int, count: int, address: str | None, port: int | None, identity: str) -> Launch:
    """The process starts its node's ranks. The user's own address and port outweigh the platform's."""
    return Launch(
        rank=rank,
        world_size=count,
        local_rank=0,
        local_world_size=1,
        node_rank=rank,
        num_nodes=count,
        even=True,
        main_address=None if variables.text(environ, "MASTER_ADDR") else address,
        main_port=None if variables.text(environ, "MASTER_PORT") else port,
        identity=identity,
        may_start_siblings=True,
    )


def main_first(environ: Environ, hosts: list[str]) -> list[str]:
    """Rank 0 must be where MASTER_ADDR says."""
    main = variables.text(environ, "MASTER_ADDR")
    return sorted(hosts, key=lambda host: host != main)


def parse_json(text: str | bytes) -> Any:
    """None if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def are_hosts(hosts: object) -> bool:
    return isinstance(hosts, list) and all(isinstance(host, str) and variables.is_host(host) for host in hosts)


def is_inside_another(environ: Environ) -> bool:
    """The platform sets no LOCAL_RANK, so a launcher that we do not know has come between. A lone 0 is a stray."""
    has_company = any(variables.text(environ, name) for name in ("RANK", "NODE_RANK"))
    return variables.text(environ, "LOCAL_RANK") not in (None, "-1", "-1" if has_company else "0")
