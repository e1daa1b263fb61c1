"""The `run` section of a SkyPilot task."""

from lightning_envs.core import variables
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import nodes
from lightning_envs.launchers.base import Launcher


class SkyPilotNodes(Launcher):
    depth = 2
    command = "SkyPilot"
    nodes_option = "`num_nodes: {}`"
    shown_variables = ("SKYPILOT_NUM_NODES", "SKYPILOT_NUM_GPUS_PER_NODE")
    _evidence = "SKYPILOT_NODE_RANK is set"
    _rank_variable = "SKYPILOT_NODE_RANK"
    _size_variable = "SKYPILOT_NUM_NODES"
    _task_variables = _variable_prefixes = ()

    def read(self, environ: Environ) -> Launch | None:
        # The `setup` section has the count, but no rank.
        if variables.text(environ, "SKYPILOT_NODE_RANK") is None:
            return None
        rank, count = variables.index_and_count(environ, "SKYPILOT_NODE_RANK", "SKYPILOT_NUM_NODES")
        variables.require(environ, ("SKYPILOT_NODE_IPS",), "SkyPilot started this process", "Do not unset it.")
        addresses = environ["SKYPILOT_NODE_IPS"].split()
        if len(addresses) != count or not nodes.are_hosts(addresses):
            raise variables.invalid(environ, "SKYPILOT_NODE_IPS", f"{count} addresses, one a line")
        identity = variables.text(environ, "SKYPILOT_TASK_ID") or addresses[0]
        return nodes.describe(environ, rank, count, addresses[0], None, identity)

    def _overrules(self, environ: Environ, deeper: Launch) -> bool:
        """On Slurm it keeps the job's variables, and so looks like a batch script."""
        return deeper.is_script
