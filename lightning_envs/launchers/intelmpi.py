"""Intel MPI's `mpiexec`, which is a Hydra."""

from lightning_envs.core import variables
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import mpich


class IntelMPI(mpich.MPICH):
    depth = 31
    _formerly = "mpich"
    _evidence = "I_MPI_HYDRA_UUID marks Intel MPI"

    def read(self, environ: Environ) -> Launch | None:
        is_intel = variables.text(environ, "I_MPI_HYDRA_UUID") and variables.text(environ, "PMI_FD")
        return super().read(environ) if is_intel else None

    def _observe(self, environ: Environ) -> Environ:
        """Hydra takes one introduction at its port, which is left to the base class's instance."""
        return environ
