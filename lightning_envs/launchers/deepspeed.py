"""DeepSpeed's own launcher. With `--launcher openmpi` or `slurm`, it is those that start the ranks."""

from lightning_envs.core import variables
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import preset
from lightning_envs.launchers.base import Launcher

_MARKS = (*preset.COMPLETE_SET, "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")


class DeepSpeed(Launcher):
    depth = 55
    command = "deepspeed"
    nodes_option = "`deepspeed --num_nodes={}`"
    tasks_option = "`deepspeed --num_gpus={}`"
    shown_variables = ("CROSS_SIZE",)
    _formerly = "preset"
    _evidence = "CROSS_RANK and LOCAL_SIZE mark DeepSpeed's launcher"
    _rank_variable = "RANK"
    _size_variable = "WORLD_SIZE"
    _task_variables = ("CROSS_RANK",)
    _variable_prefixes = ("CROSS_",)
    _starts_sweeps = False
    _ranks_by_hand = True

    def read(self, environ: Environ) -> Launch | None:
        return preset.describe(environ) if all(variables.text(environ, name) for name in _MARKS) else None
