"""Kubeflow's PyTorchJob and Trainer, where the pod's command is the script itself."""

from lightning_envs.core import variables
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import nodes
from lightning_envs.launchers.base import Launcher
from lightning_envs.schedulers import kubernetes


class Kubeflow(Launcher):
    depth = 5
    command = "Kubeflow"
    nodes_option = "{} replicas in all (`numNodes` in a TrainJob)"
    shown_variables = ("PET_NPROC_PER_NODE", "PET_MASTER_ADDR", "PET_MASTER_PORT")
    _formerly = "preset"
    _evidence = "PET_NNODES marks a pod of Kubeflow"
    _rank_variable = "PET_NODE_RANK"
    _task_variables = _variable_prefixes = ()
    _starts_sweeps = False
    _sets_rank = True

    def read(self, environ: Environ) -> Launch | None:
        count = variables.text(environ, "PET_NNODES")
        if not kubernetes.is_pod(environ) or count is None or nodes.is_inside_another(environ):
            return None
        if variables.text(environ, "PET_NODE_RANK") is None:
            if variables.text(environ, "RANK") or count.rpartition(":")[2] == "1":
                return None
            raise LaunchError(
                f"PET_NNODES={count} marks an elastic PyTorchJob, whose pods have no ranks and would train alone.\n"
                "Start the script with `torchrun`, which needs no options there."
            )
        rank, size = variables.index_and_count(environ, "PET_NODE_RANK", "PET_NNODES")
        address = variables.main_address(environ, "PET_MASTER_ADDR")
        return nodes.describe(environ, rank, size, address, variables.main_port(environ, "PET_MASTER_PORT"), "")
