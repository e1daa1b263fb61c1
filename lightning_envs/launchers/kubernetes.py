"""An indexed Job of Kubernetes. It is often a sweep, so only the manifest's size and address make it one job."""

from lightning_envs.core import variables
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import nodes
from lightning_envs.launchers.base import Launcher
from lightning_envs.schedulers import kubernetes


class IndexedJob(Launcher):
    depth = 1
    command = "Kubernetes"
    nodes_option = "`completions`, `parallelism` and WORLD_SIZE all {}"
    shown_variables = ("JOB_COMPLETION_INDEX",)
    _evidence = "JOB_COMPLETION_INDEX, WORLD_SIZE and MASTER_ADDR are set"
    _rank_variable = "JOB_COMPLETION_INDEX"
    _task_variables = _variable_prefixes = ()
    _ranks_by_hand = True

    def read(self, environ: Environ) -> Launch | None:
        if not kubernetes.joins_its_indices(environ) or nodes.is_inside_another(environ):
            return None
        rank, size = variables.index_and_count(environ, "JOB_COMPLETION_INDEX", "WORLD_SIZE")
        return nodes.describe(environ, rank, size, None, None, environ["MASTER_ADDR"])
