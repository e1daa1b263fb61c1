"""Lightning as the launcher: the siblings that it starts on a node, and its multi-node recipe."""

import json
from dataclasses import asdict, replace

from lightning_envs.core import variables
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ

# Lightning tells its children neither how many they are on the node nor who started their parent.
PARENT = "LIGHTNING_ENVS_PARENT"

_MARKS_OF_A_TASK = (
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_PROCID",
    "PMIX_NAMESPACE",
    "OMPI_COMM_WORLD_RANK",
    "MPI_LOCALRANKID",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_ERROR_FILE",
    "BAGUA_SERVICE_PORT",
)


def task_marks(environ: Environ) -> list[str]:
    """Values that a task passes on to all that it starts, until another launcher comes between."""
    return [environ.get(name, "") for name in _MARKS_OF_A_TASK]


def describe_parent(environ: Environ, parent: Launch) -> str:
    """Write the value of `PARENT` for the children of `parent`, which is local rank 0 of the whole job."""
    return json.dumps({"marks": task_marks(environ), "launch": asdict(parent)})


def read_sibling(environ: Environ) -> Launch | None:
    """Describe this process, or return None if its parent left it no note."""
    if (note := variables.text(environ, PARENT)) is None:
        return None
    try:
        content = json.loads(note)
        if content["marks"] != task_marks(environ):
            return None
        parent = Launch(**content["launch"])
    except (ValueError, TypeError, KeyError, RecursionError):
        raise variables.invalid(environ, PARENT, "unset: lightning_envs sets it for Lightning's children") from None
    local_rank = variables.required_integer(environ, "LOCAL_RANK")
    return replace(parent, rank=parent.rank + local_rank, local_rank=local_rank)


def read(environ: Environ) -> Launch | None:
    """Describe a process that has NODE_RANK where Lightning expects it, or return None."""
    local = variables.text(environ, "LOCAL_RANK") is not None
    if variables.text(environ, "NODE_RANK") is None or (local and variables.text(environ, "RANK")):
        return None
    node_rank = variables.required_integer(environ, "NODE_RANK")
    local_rank = variables.integer(environ, "LOCAL_RANK") or 0
    local_size = variables.integer(environ, "LOCAL_WORLD_SIZE", 1) if local else None
    rank = node_rank * (local_size or local_rank + 1) + local_rank
    world_size = max(variables.integer(environ, "WORLD_SIZE", 1) or 1, rank + 1, local_size or 1)
    if world_size == 1 and not variables.text(environ, "MASTER_ADDR"):
        return None
    return replace(
        stock_place(rank, world_size, local_rank, local_size, node_rank),
        main_address=variables.main_address(environ),
        main_port=variables.main_port(environ),
        has_siblings=local,
        provisional=not local or (node_rank > 0 and local_size is None),
    )


def stock_place(rank: int, world_size: int, local_rank: int, local_size: int | None, node_rank: int | None) -> Launch:
    """A place in a job that Lightning runs under an environment that is not ours."""
    return Launch(
        "lightning",
        rank,
        world_size,
        local_rank,
        local_size,
        node_rank=node_rank,
        num_nodes=None,
        identity="lightning",
        has_siblings=True,
        left_to_lightning=True,
    )
