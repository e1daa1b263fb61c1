"""A custom job of Vertex AI."""

from lightning_envs.core import variables
from lightning_envs.core.launch import Launch, alone
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import nodes
from lightning_envs.launchers.base import Launcher

# The primary replica's pool and the workers', under their old names too. The other pools reduce or evaluate.
_TRAINING_POOLS = ("workerpool0", "chief", "master", "workerpool1", "worker")


class Vertex(Launcher):
    depth = 5
    command = "Vertex AI"
    nodes_option = "{} replicas in the first two worker pools"
    _formerly = "preset"
    _evidence = "CLUSTER_SPEC lists the replicas of Vertex AI"
    _task_variables = _variable_prefixes = ()
    _sets_rank = True

    def read(self, environ: Environ) -> Launch | None:
        text = variables.text(environ, "CLUSTER_SPEC") or ""
        # Other programs have a variable of this name.
        is_vertex = variables.text(environ, "CLOUD_ML_JOB_ID") or '"workerpool0"' in text
        if not text or not is_vertex or nodes.is_inside_another(environ):
            return None
        spec = nodes.parse_json(text)
        try:
            own = spec["task"]["type"], spec["task"]["index"]
            if own[0] not in _TRAINING_POOLS:
                return alone()
            pools = {pool: spec["cluster"].get(pool, ()) for pool in _TRAINING_POOLS}
            replicas = [(pool, index) for pool, members in pools.items() for index in range(len(members))]
            rank, (host, _, port) = replicas.index(own), pools[replicas[0][0]][0].rpartition(":")
            if not variables.is_host(host) or int(port) not in range(1, 2**16):
                raise ValueError
        except (TypeError, LookupError, AttributeError, ValueError):
            raise variables.invalid(
                environ, "CLUSTER_SPEC", "JSON with a `cluster` and this replica's `task`"
            ) from None
        return nodes.describe(environ, rank, len(replicas), host, int(port), host)
