"""Open MPI 4 and 5. Its NODE_RANK variable is a process's index on its node, not the node's index."""

from lightning_envs.core import variables
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import mpi

_NAMES = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")


def read(environ: Environ) -> Launch | None:
    """Describe this process, or return None if mpirun did not start it."""
    if not any(variables.text(environ, name) for name in _NAMES[:2]):
        return None
    # Open MPI 4's namespace is a 16-bit hash that can repeat, but it comes with a random key.
    identity = f"{environ.get('PMIX_NAMESPACE', '')}/{environ.get('OMPI_MCA_orte_precondition_transports', '')}"
    return mpi.describe(environ, "openmpi", _NAMES, identity)
