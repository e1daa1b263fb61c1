"""Hydra, the launcher of MPICH and Intel MPI."""

import functools
import importlib.util
import os
from dataclasses import replace

from lightning_envs.core import variables
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.launch import Launch
from lightning_envs.core.route import Route
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import mpi, pmi
from lightning_envs.launchers.base import Launcher, Listen


class MPICH(Launcher):
    depth = 30
    command = "mpiexec"
    tasks_option = "`mpiexec -ppn {}`"
    shown_variables = ("PMI_SIZE",)
    _evidence = "MPI_LOCALRANKID is set"
    _rank_variable = "PMI_RANK"
    _size_variable = "PMI_SIZE"
    _task_variables = ("MPI_LOCALRANKID",)
    _variable_prefixes = ("PMI", "HYDRA_", "I_MPI_", "MPI")

    def read(self, environ: Environ) -> Launch | None:
        if not _started_by_hydra(environ):
            return None
        rank_name = "PMI_RANK" if variables.text(environ, "PMI_RANK") else "PMI_ID"
        return mpi.describe(environ, "mpich", (rank_name, "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"), "hydra")

    @functools.cached_property
    def _hydra(self) -> pmi.Conversation:
        return pmi.Conversation()

    def _observe(self, environ: Environ) -> Environ:
        """`mpiexec -pmi-port` gives the size only over its socket."""
        if (
            variables.text(environ, "PMI_PORT")
            and not variables.text(environ, "PMI_SIZE")
            and _started_by_hydra(environ)
        ):
            # Exported, so that no child of this rank introduces itself to Hydra again.
            os.environ["PMI_SIZE"] = size = str(self._hydra.size)
            return {**environ, "PMI_SIZE": size}
        return environ

    def _lets_rank_zero_lead(self, launch: Launch) -> bool:
        """The script's `MPI_Init` would use Hydra's socket while we wait on it."""
        return bool(launch.main_address and launch.main_port) or importlib.util.find_spec("mpi4py") is None

    def _route(self, launch: Launch, given: Route, deadline: Deadline, listen: Listen) -> Route:
        # Hydra passes every variable to every rank, so all ranks take the same branch.
        if given.hosts and given.given_port:
            return given
        route = replace(given, identity=f"mpich/{self._hydra.job_name}").with_derived_ports(launch)
        if route.hosts:
            return route
        announcement = None
        if launch.rank == 0:
            opened, names = listen(route)
            announcement = ",".join([str(opened), *names])
        port, *hosts = self._hydra.broadcast(announcement, deadline).split(",")
        return Route(route.identity, tuple(hosts), "rank 0's host, from PMI", int(port))


def _started_by_hydra(environ: Environ) -> bool:
    # `srun --mpi=pmi2` sets PMI_RANK too, but no local rank.
    return variables.text(environ, "MPI_LOCALRANKID") is not None and any(
        variables.text(environ, name) for name in ("PMI_RANK", "PMI_ID")
    )
