"""LSF's jsrun, which Lightning has its own class for. It may set Open MPI's variables too."""

from lightning_envs.core import variables
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ

_MARKS = ("LSB_JOBID", "LSB_DJOB_RANKFILE", "JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_SIZE")


def read(environ: Environ) -> Launch | None:
    """Describe this process, or return None if Lightning would not take it for an LSF task."""
    if not all(variables.text(environ, name) for name in _MARKS):
        return None
    rank = variables.integer(environ, "JSM_NAMESPACE_RANK")
    return Launch(
        "lsf",
        rank or 0,
        variables.required_integer(environ, "JSM_NAMESPACE_SIZE", 1),
        variables.required_integer(environ, "JSM_NAMESPACE_LOCAL_RANK"),
        variables.integer(environ, "JSM_NAMESPACE_LOCAL_SIZE", 1),
        node_rank=None,
        num_nodes=None,
        even=None,
        main_address=variables.main_address(environ),
        main_port=variables.main_port(environ),
        identity="lsf",
        left_to_lightning=True,
        provisional=rank is None,
    )
