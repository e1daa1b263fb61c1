"""LSF's jsrun, which Lightning has its own class for. It may set Open MPI's variables too."""

from lightning_envs.core import variables
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.launchers.base import Launcher

_MARKS = ("LSB_JOBID", "LSB_DJOB_RANKFILE", "JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_SIZE")


class LSF(Launcher):
    depth = 50
    command = "jsrun"
    _evidence = "jsrun's variables are set, so the Trainer is left to Lightning"
    _size_variable = "JSM_NAMESPACE_SIZE"
    _task_variables = _variable_prefixes = ()
    _corrects_early_rank = False

    def read(self, environ: Environ) -> Launch | None:
        if not all(variables.text(environ, name) for name in _MARKS):
            return None
        rank = variables.integer(environ, "JSM_NAMESPACE_RANK")
        return Launch(
            rank=rank or 0,
            world_size=variables.required_integer(environ, "JSM_NAMESPACE_SIZE", 1),
            local_rank=variables.required_integer(environ, "JSM_NAMESPACE_LOCAL_RANK"),
            local_world_size=variables.integer(environ, "JSM_NAMESPACE_LOCAL_SIZE", 1),
            left_to_lightning=True,
            provisional=rank is None,
        )
