"""An Azure ML job with `type: pytorch`."""

from dataclasses import replace

from lightning_envs.core import variables
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import preset
from lightning_envs.launchers.base import Launcher

_MARKS = ("AZUREML_RUN_ID", *preset.COMPLETE_SET, "NODE_RANK", "LOCAL_RANK")


class AzureML(Launcher):
    depth = 5
    command = "Azure ML"
    nodes_option = "`instance_count: {}`"
    tasks_option = "`process_count_per_instance: {}`"
    shown_variables = ("AZUREML_RUN_ID",)
    _formerly = "preset"
    _evidence = "AZUREML_RUN_ID and the ranks of Azure ML are set"
    _rank_variable = "RANK"
    _size_variable = "WORLD_SIZE"
    _task_variables = _variable_prefixes = ()
    _starts_sweeps = False
    _ranks_by_hand = _sets_rank = True

    def read(self, environ: Environ) -> Launch | None:
        if not all(variables.text(environ, name) for name in _MARKS):
            return None
        # A node's only process has a LOCAL_RANK too, so only the rendezvous tells whether it stands for the node.
        return replace(preset.describe(environ), may_start_siblings=True)
