"""Hydra, the launcher of MPICH and Intel MPI."""

import functools
import os
import threading
from dataclasses import replace

from lightning_envs.core import variables
from lightning_envs.core.deadline import Deadline, timeout_seconds, wait_attentively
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

    def __init__(self) -> None:
        self._routed = threading.Event()

    def read(self, environ: Environ) -> Launch | None:
        if not _started_by_hydra(environ):
            return None
        rank_name = "PMI_RANK" if variables.text(environ, "PMI_RANK") else "PMI_ID"
        return mpi.describe(environ, "mpich", (rank_name, "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"), "hydra")

    @functools.cached_property
    def _hydra(self) -> pmi.Conversation:
        return pmi.Conversation("Hydra", has_names=True)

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

    def _wait_until_script_may_go_on(self, launch: Launch) -> None:
        """The script's `MPI_Init` would use the socket while we do."""
        if not launch.has_siblings:
            wait_attentively(self._routed.wait, timeout_seconds())

    def _route(self, launch: Launch, given: Route, deadline: Deadline, listen: Listen) -> Route:
        try:
            # Hydra passes every variable to every rank, so all ranks take the same branch.
            if given.hosts and given.given_port:
                return given
            route = replace(given, identity=f"mpich/{self._hydra.job_name}").with_derived_ports(launch)
            return route if route.hosts else self._hydra.route_to_rank_zero(launch, route, deadline, listen)
        finally:
            self._routed.set()


def _started_by_hydra(environ: Environ) -> bool:
    # `srun --mpi=pmi2` sets PMI_RANK too, but no local rank.
    return variables.text(environ, "MPI_LOCALRANKID") is not None and any(
        variables.text(environ, name) for name in ("PMI_RANK", "PMI_ID")
    )
