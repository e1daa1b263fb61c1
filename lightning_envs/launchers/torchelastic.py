"""torchrun, and whatever else is built on torchelastic."""

import re

from lightning_envs.core import variables
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import preset

ERROR_FILE = re.compile(r"(?P<attempt>.*attempt_[0-9]+)[/\\](?P<local_rank>[0-9]{1,9})[/\\]error\.json", re.DOTALL)


def is_worker(environ: Environ) -> bool:
    return variables.text(environ, "TORCHELASTIC_RUN_ID") is not None


def read(environ: Environ) -> Launch | None:
    """Describe this process, or return None if it is not a torchelastic worker."""
    if not is_worker(environ):
        return None
    names = (*preset.COMPLETE_SET, "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
    variables.require(
        environ,
        names,
        "TORCHELASTIC_RUN_ID says that torchrun started this process",
        "Do not unset the launcher's variables.",
    )
    rank, world_size = variables.index_and_count(environ, "RANK", "WORLD_SIZE")
    local_rank, local_size = variables.index_and_count(environ, "LOCAL_RANK", "LOCAL_WORLD_SIZE", world_size)
    node_rank = variables.required_integer(environ, "GROUP_RANK", 0, world_size - 1)
    num_nodes = 1 if local_size == world_size else variables.integer(environ, "GROUP_WORLD_SIZE", 2, world_size)
    even = None
    if num_nodes is not None and (num_nodes <= 2 or local_size * num_nodes != world_size):
        even = local_size * num_nodes == world_size
    if local_rank == 0 and local_size > 1:
        local_rank = _true_local_rank(environ, rank, world_size, local_size, node_rank, num_nodes)
    return Launch(
        "torchelastic",
        rank,
        world_size,
        local_rank,
        local_size,
        node_rank=node_rank,
        num_nodes=num_nodes,
        even=even,
        main_address=variables.main_address(environ),
        main_port=variables.main_port(environ),
        identity="torchelastic",
        agent_store=environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )


def _true_local_rank(
    environ: Environ, rank: int, world_size: int, local_size: int, node_rank: int, num_nodes: int | None
) -> int:
    """See through `--virtual-local-rank`, which gives every worker LOCAL_RANK=0 and one visible GPU."""
    if match := ERROR_FILE.fullmatch(environ.get("TORCHELASTIC_ERROR_FILE", "")):
        return int(match["local_rank"])
    visible = variables.text(environ, "CUDA_VISIBLE_DEVICES")
    if visible is None or "," in visible:
        return 0
    # A node's ranks are consecutive, so its first rank is all that we need.
    if node_rank == 0:
        return rank
    if node_rank + 1 == num_nodes:
        return rank - (world_size - local_size)
    if world_size % local_size == 0 and rank // local_size == node_rank:
        return rank % local_size
    raise LaunchError(
        "With --virtual-local-rank on uneven nodes, only the log folder tells a worker's true local rank.\n"
        "Give torchrun a real --log-dir, or none."
    )
