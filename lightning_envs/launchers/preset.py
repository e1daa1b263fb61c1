"""Variables set by hand, or by a launcher without marks of its own."""

from lightning_envs.core import variables
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.launchers.base import Launcher

COMPLETE_SET = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Preset(Launcher):
    depth = 3
    shown_variables = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "GROUP_RANK", "PET_NNODES")
    _evidence = "RANK and WORLD_SIZE are set"
    _rank_variable = "RANK"
    _size_variable = "WORLD_SIZE"
    _task_variables = _variable_prefixes = ()
    _starts_sweeps = False
    _ranks_by_hand = True

    def read(self, environ: Environ) -> Launch | None:
        # -1 is a common way to say "not distributed".
        if variables.text(environ, "RANK") in (None, "-1"):
            return None
        seen = f"RANK={variables.integer(environ, 'RANK')} is set"
        variables.require(environ, ("WORLD_SIZE",), seen, "Set it on every process, or unset RANK to run alone.")
        return describe(environ)

    def _overrules(self, environ: Environ, deeper: Launch) -> bool:
        """They are stale copies, unless they are a complete set with another size: an unknown inner launcher's."""
        is_complete = all(variables.text(environ, name) for name in COMPLETE_SET)
        size = variables.text(environ, "WORLD_SIZE") or ""
        return is_complete and size.isdecimal() and size.lstrip("0") != str(deeper.world_size)


def describe(environ: Environ) -> Launch:
    if variables.text(environ, "LOCAL_RANK") is None:
        # Kubeflow's RANK counts pods, while its WORLD_SIZE may count their GPUs.
        pods = (variables.text(environ, "PET_NNODES") or "").isdecimal()
        rank, world_size = variables.index_and_count(environ, "RANK", "PET_NNODES" if pods else "WORLD_SIZE")
        if not _local_size_name(environ) or variables.integer(environ, _local_size_name(environ), 1) == 1:
            return _launch(rank, world_size, 0, 1, node_rank=rank, may_start_siblings=True)
        seen = f"{_local_size_name(environ)} says that this node runs several processes"
        variables.require(environ, ("LOCAL_RANK",), seen, "Set it on every process.")

    rank, world_size = variables.index_and_count(environ, "RANK", "WORLD_SIZE")
    local_size: int | None = 1 if world_size == 1 else None
    local_rank = variables.required_integer(environ, "LOCAL_RANK", 0, world_size - 1)
    if name := _local_size_name(environ):
        local_rank, local_size = variables.index_and_count(environ, "LOCAL_RANK", name, world_size)
    node_name = next((name for name in ("NODE_RANK", "GROUP_RANK", "CROSS_RANK") if variables.text(environ, name)), "")
    node_rank = variables.integer(environ, node_name, 0, world_size - 1)
    return _launch(rank, world_size, local_rank, local_size, node_rank=node_rank, may_start_siblings=False)


def _local_size_name(environ: Environ) -> str:
    return next((name for name in ("LOCAL_WORLD_SIZE", "LOCAL_SIZE") if variables.text(environ, name)), "")


def _launch(
    rank: int,
    world_size: int,
    local_rank: int,
    local_size: int | None,
    *,
    node_rank: int | None,
    may_start_siblings: bool,
) -> Launch:
    one_host = local_size == world_size
    return Launch(
        rank=rank,
        world_size=world_size,
        local_rank=local_rank,
        local_world_size=local_size,
        node_rank=0 if one_host else node_rank,
        num_nodes=world_size if may_start_siblings else None,
        even=may_start_siblings or None,
        may_start_siblings=may_start_siblings,
    )
