"""A multi-node parallel job of AWS Batch."""

from dataclasses import replace

from lightning_envs.core import variables
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.launch import Launch
from lightning_envs.core.route import LOOPBACK, Route
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import nodes
from lightning_envs.launchers.base import Launcher, Listen

_INDEX, _COUNT, _MAIN = (f"AWS_BATCH_JOB_{name}" for name in ("NODE_INDEX", "NUM_NODES", "MAIN_NODE_INDEX"))
_ADDRESS = "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS"


class BatchNodes(Launcher):
    depth = 2
    command = "AWS Batch"
    nodes_option = "`numNodes: {}`"
    shown_variables = (_COUNT, _MAIN)
    _evidence = f"{_INDEX} is set"
    _rank_variable = _INDEX
    _size_variable = _COUNT
    _task_variables = _variable_prefixes = ()

    def read(self, environ: Environ) -> Launch | None:
        if variables.text(environ, _INDEX) is None:
            return None
        index, count = variables.index_and_count(environ, _INDEX, _COUNT)
        # The main node starts first, and its exit decides the job's.
        rank = (index - variables.required_integer(environ, _MAIN, 0, count - 1)) % count
        if rank and not variables.text(environ, "MASTER_ADDR"):
            variables.require(environ, (_ADDRESS,), "This is a child node of AWS Batch", "Do not unset it.")
        identity = f"{environ.get('AWS_BATCH_JOB_ID', '').partition('#')[0]}/{environ.get('AWS_BATCH_JOB_ATTEMPT')}"
        return nodes.describe(environ, rank, count, variables.main_address(environ, _ADDRESS), None, identity)

    def _route(self, launch: Launch, given: Route, deadline: Deadline, listen: Listen) -> Route:
        route = super()._route(launch, given, deadline, listen)
        return route if route.hosts else replace(route, hosts=(LOOPBACK,), source="the main node")
