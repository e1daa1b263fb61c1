"""What Open MPI and MPICH have in common: ranks and sizes, but nothing about the other hosts."""

from lightning_envs.core import variables
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ


def describe(environ: Environ, launcher: str, names: tuple[str, str, str, str], identity: str) -> Launch:
    """Build the record from the variables that hold the rank, the size, the local rank and the local size."""
    variables.require(environ, names, f"The launcher is {launcher}", "Do not unset the launcher's variables.")
    rank, world_size = variables.index_and_count(environ, names[0], names[1])
    local_rank, local_size = variables.index_and_count(environ, names[2], names[3], world_size)
    return Launch(
        rank=rank,
        world_size=world_size,
        local_rank=local_rank,
        local_world_size=local_size,
        identity=identity,
        may_start_siblings=True,
    )
