"""HPE Cray's PALS, the `mpiexec` of Polaris and Aurora. Slurm and Flux imitate its variables, so it is asked after."""

import os
import struct
from dataclasses import replace
from typing import NamedTuple

from lightning_envs.core import variables
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.launch import Launch
from lightning_envs.core.route import Route
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import hostfile
from lightning_envs.launchers.base import Launcher, Listen

_APINFO = "PALS_APINFO"
# The version; then the record size, the offset and the count, of the ranks and of the nodes.
_HEADER = struct.Struct("=i60xQQi4xQQi")
_VERSIONS = range(1, 6)


class PALS(Launcher):
    depth = 8
    command = "mpiexec"
    tasks_option = "`mpiexec --ppn {}`"
    shown_variables = ("PALS_APID", "PALS_LOCAL_SIZE", _APINFO, "PBS_NODEFILE")
    _evidence = "PALS_RANKID is set"
    _rank_variable = "PALS_RANKID"
    _task_variables = ("PALS_APID", "PALS_RANKID")
    _variable_prefixes = ("PALS_", "PMI")

    def read(self, environ: Environ) -> Launch | None:
        if not (variables.text(environ, "PALS_RANKID") and variables.text(environ, "PALS_APID")):
            return None
        # Slurm's imitation numbers its launches, where PALS has UUIDs.
        if variables.text(environ, "SLURM_STEP_ID") and "-" not in environ["PALS_APID"]:
            return None
        # Polaris has PMI_SIZE, and Aurora only the file.
        size = variables.integer(environ, "PMI_SIZE", 1)
        if size is None and variables.text(environ, _APINFO):
            size = _read_layout(environ).size
        elif size is None:
            seen = f"PALS started this process, and told the number of ranks neither by PMI_SIZE nor by {_APINFO}"
            variables.require(environ, ("WORLD_SIZE",), seen, "Export it with the value of `mpiexec -n`.")
            size = variables.required_integer(environ, "WORLD_SIZE", 1)
        return Launch(
            rank=variables.required_integer(environ, "PALS_RANKID", 0, size - 1),
            world_size=size,
            local_rank=variables.required_integer(environ, "PALS_LOCAL_RANKID"),
            local_world_size=variables.integer(environ, "PALS_LOCAL_SIZE", 1),
            identity=environ["PALS_APID"].strip(),
            may_start_siblings=True,
        )

    def _overrules(self, environ: Environ, deeper: Launch) -> bool:
        return deeper.is_script

    def _route(self, launch: Launch, given: Route, deadline: Deadline, listen: Listen) -> Route:
        route, environ = given.with_derived_ports(launch), os.environ
        has_node_file = variables.text(environ, "PBS_NODEFILE") is not None
        path = variables.text(environ, _APINFO)
        if not route.hosts and path and (os.path.exists(path) or not has_node_file):
            return replace(route, hosts=(_read_layout(environ).main_host,), source=f"rank 0's host, from {_APINFO}")
        if not route.hosts and has_node_file:
            nodes_before = variables.integer(environ, "PALS_NODEID") or 0
            hosts = hostfile.candidates(hostfile.slots(environ, "PBS_NODEFILE"), nodes_before)
            return replace(route, hosts=hosts, source="the first of the hosts in PBS_NODEFILE that were tried")
        return route


class _Layout(NamedTuple):
    size: int
    main_host: str


def _read_layout(environ: Environ) -> _Layout:
    path = environ[_APINFO].strip()
    content = hostfile.read_bytes(path, _APINFO)
    try:
        version, rank_bytes, ranks_at, size, node_bytes, nodes_at, num_nodes = _HEADER.unpack_from(content)
        (node,) = struct.unpack_from("=8xi", content, ranks_at)
        (name,) = struct.unpack_from("=4x64s", content, nodes_at + node * node_bytes)
    except (struct.error, OverflowError):
        raise hostfile.malformed(path, _APINFO, "is cut short, or is not PALS's") from None
    host = name.partition(b"\0")[0].decode(errors="replace")
    is_whole = 0 <= node < num_nodes <= size and rank_bytes >= 12 and ranks_at + size * rank_bytes <= len(content)
    if version not in _VERSIONS or not is_whole or not variables.is_host(host):
        raise hostfile.malformed(path, _APINFO, f"has no layout that we know (its version is {version})")
    return _Layout(size, host)
