"""Open MPI 4 and 5. Its NODE_RANK variable is a process's index on its node, not the node's index."""

from dataclasses import replace

from lightning_envs.core import variables
from lightning_envs.core.deadline import Background, Deadline
from lightning_envs.core.errors import LaunchTimeout
from lightning_envs.core.launch import Launch
from lightning_envs.core.route import Route
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import mpi, pmix
from lightning_envs.launchers.base import Launcher, Listen

_NAMES = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")


class OpenMPI(Launcher):
    depth = 40
    command = "mpirun"
    tasks_option = "`mpirun --map-by ppr:{}:node`"
    shown_variables = ("OMPI_COMM_WORLD_SIZE",)
    _evidence = "OMPI_COMM_WORLD_RANK is set"
    _rank_variable = "OMPI_COMM_WORLD_RANK"
    _size_variable = "OMPI_COMM_WORLD_SIZE"
    _task_variables = ("PMIX_NAMESPACE", "OMPI_COMM_WORLD_RANK")
    _variable_prefixes = ("OMPI_", "PMI", "PRTE_", "HWLOC_")

    def read(self, environ: Environ) -> Launch | None:
        if not (variables.text(environ, _NAMES[0]) or variables.text(environ, _NAMES[1])):
            return None
        # Open MPI 4's namespace is a 16-bit hash that can repeat, but it comes with a random key.
        identity = f"{environ.get('PMIX_NAMESPACE', '')}/{environ.get('OMPI_MCA_orte_precondition_transports', '')}"
        return mpi.describe(environ, "openmpi", _NAMES, identity)

    def _route(self, launch: Launch, given: Route, deadline: Deadline, listen: Listen) -> Route:
        route = given.with_derived_ports(launch)
        if launch.on_one_host:
            return route
        asking = Background(lambda: _ask_for_hosts(launch, route))
        if not asking.wait(deadline.left):
            raise LaunchTimeout(
                f"Open MPI did not tell rank 0's host within {deadline.seconds:g} s; a rank may not have started.\n"
                "Launch with `-x MASTER_ADDR=HOST`, naming the host of rank 0, to learn which."
            )
        return asking.result()


def _ask_for_hosts(launch: Launch, route: Route) -> Route:
    """Asked even beside MASTER_ADDR, which mpirun passes only to the ranks on its own host."""
    if hosts := pmix.hosts_by_rank(launch.world_size if launch.rank == 0 else 1):
        source = route.source if route.hosts else "rank 0's host, from PMIx"
        return replace(route, hosts=(*route.hosts, hosts[0]), source=source, hosts_by_rank=tuple(hosts))
    if not route.hosts and (host := pmix.first_host_through_mpi()):
        return replace(route, hosts=(host,), source="rank 0's host, from an MPI broadcast")
    return route
