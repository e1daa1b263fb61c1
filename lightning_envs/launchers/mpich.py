"""Hydra, the launcher of MPICH and Intel MPI."""

from lightning_envs.core import variables
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import mpi


def _started_by_hydra(environ: Environ) -> bool:
    # `srun --mpi=pmi2` sets PMI_RANK too, but no local rank.
    return variables.text(environ, "MPI_LOCALRANKID") is not None and any(
        variables.text(environ, name) for name in ("PMI_RANK", "PMI_ID")
    )


def must_ask_for_size(environ: Environ) -> bool:
    """Tell `mpiexec -pmi-port`, which gives the size only over its socket."""
    return (
        variables.text(environ, "PMI_PORT") is not None
        and variables.text(environ, "PMI_SIZE") is None
        and _started_by_hydra(environ)
    )


def read(environ: Environ) -> Launch | None:
    """Describe this process, or return None if Hydra did not start it."""
    if not _started_by_hydra(environ):
        return None
    rank_name = "PMI_RANK" if variables.text(environ, "PMI_RANK") else "PMI_ID"
    return mpi.describe(environ, "mpich", (rank_name, "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"), "")
