"""Lightning as the launcher: its multi-node recipe, and the processes that it starts under a stock environment."""

from dataclasses import replace

from lightning_envs.core import variables
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.launchers.base import Launcher


class Lightning(Launcher):
    depth = 6
    shown_variables = ("NODE_RANK",)
    _evidence = "NODE_RANK is set, so the Trainer is left to Lightning"
    _size_variable = "WORLD_SIZE"
    _task_variables = _variable_prefixes = ()

    def read(self, environ: Environ) -> Launch | None:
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
            has_siblings=local,
            provisional=not local or (node_rank > 0 and local_size is None),
        )

    def _overrules(self, environ: Environ, deeper: Launch) -> bool:
        """Beside a launcher of several tasks, NODE_RANK is a stale copy unless stock Lightning would run by it."""
        if deeper.world_size == 1:
            return True
        stock_detects_slurm = "SLURM_NTASKS" in environ and environ.get("SLURM_JOB_NAME") not in ("bash", "interactive")
        return deeper.local_world_size == 1 and deeper.even is not False and not stock_detects_slurm


def stock_place(rank: int, world_size: int, local_rank: int, local_size: int | None, node_rank: int | None) -> Launch:
    """A place in a job that Lightning runs under an environment that is not ours."""
    return Launch(
        launcher="lightning",
        rank=rank,
        world_size=world_size,
        local_rank=local_rank,
        local_world_size=local_size,
        node_rank=node_rank,
        even=True,
        has_siblings=True,
        left_to_lightning=True,
    )
