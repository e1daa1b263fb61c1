"""torchrun, and whatever else is built on torchelastic."""

import contextlib
from dataclasses import replace
from pathlib import Path

from lightning_envs.core import variables
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import agent, preset
from lightning_envs.launchers.base import Launcher


def is_worker(environ: Environ) -> bool:
    return variables.text(environ, "TORCHELASTIC_RUN_ID") is not None


class TorchElastic(Launcher):
    depth = 60
    command = "torchrun"
    nodes_option = "`torchrun --nnodes={}`"
    tasks_option = "`torchrun --nproc-per-node={}`"
    shown_variables = ("TORCHELASTIC_RESTART_COUNT",)
    _evidence = "TORCHELASTIC_RUN_ID is set"
    _rank_variable = "RANK"
    _size_variable = "WORLD_SIZE"
    _task_variables = ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE")
    _variable_prefixes = ("TORCHELASTIC_", "GROUP_", "ROLE_")
    _starts_sweeps = False
    _changes_status = True

    def read(self, environ: Environ) -> Launch | None:
        if not is_worker(environ):
            return None
        seen = "TORCHELASTIC_RUN_ID says that torchrun started this process"
        variables.require(environ, ("RANK", "WORLD_SIZE"), seen, "Do not unset the launcher's variables.")
        names = ("MASTER_ADDR", "MASTER_PORT", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK")
        if not all(variables.text(environ, name) for name in names):
            # torchrun sets them all. Whatever imitates it was written for the defaults of Lightning's own class.
            return replace(preset.describe(environ), left_to_lightning=True)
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
            rank=rank,
            world_size=world_size,
            local_rank=local_rank,
            local_world_size=local_size,
            node_rank=node_rank,
            num_nodes=num_nodes,
            even=even,
            agent_store=environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )

    def _lasting_folder(self, environ: Environ) -> Path | None:
        return agent.lasting_folder() if is_worker(environ) else None

    def _restarts(self, environ: Environ) -> int | None:
        with contextlib.suppress(LaunchError):
            if is_worker(environ) and variables.integer(environ, "TORCHELASTIC_MAX_RESTARTS"):
                return variables.integer(environ, "TORCHELASTIC_RESTART_COUNT") or 0
        return None


def _true_local_rank(
    environ: Environ, rank: int, world_size: int, local_size: int, node_rank: int, num_nodes: int | None
) -> int:
    """See through `--virtual-local-rank`, which gives every worker LOCAL_RANK=0 and one visible GPU."""
    if match := agent.ERROR_FILE.fullmatch(environ.get("TORCHELASTIC_ERROR_FILE", "")):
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
