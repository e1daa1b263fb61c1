"""Flux's `flux run`, and the script of `flux batch`."""

import functools
import os
import shutil
import socket
from dataclasses import replace

from lightning_envs.core import commands, variables
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch, alone
from lightning_envs.core.route import Route
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import pmi
from lightning_envs.launchers.base import Launcher, Listen
from lightning_envs.launchers.hostlist import expand_hostlist

# In Flux 0.88, `flux job taskmap` now and then never answers on one of a job's nodes.
_SECONDS_FOR_THE_TASKMAP = 10
# Rank 0 is on the first, unless a task map written by hand says otherwise.
_HOSTS_TO_SEARCH = 8


class FluxRun(Launcher):
    depth = 15
    command = "flux run"
    nodes_option = "`flux run --nodes={}`"
    tasks_option = "`flux run --tasks-per-node={}`"
    shown_variables = ("FLUX_JOB_ID", "FLUX_JOB_SIZE", "FLUX_JOB_NNODES")
    _rank_variable = "FLUX_TASK_RANK"
    _size_variable = "FLUX_JOB_SIZE"
    _task_variables = ("FLUX_JOB_ID", "FLUX_TASK_RANK")
    _variable_prefixes = ("FLUX_", "PMI")
    _hint_for_one_task = " A batch script or a shell is one task: put `flux run` before the command."

    def read(self, environ: Environ) -> Launch | None:
        if variables.text(environ, "FLUX_TASK_RANK") is None:
            # An instance hides the Slurm job around it, so Slurm's variables are those of a job that it submitted.
            is_script = variables.text(environ, "FLUX_ENCLOSING_ID") and not variables.text(environ, "SLURM_JOB_ID")
            return alone(is_script=True) if is_script else None
        rank, size = variables.index_and_count(environ, "FLUX_TASK_RANK", "FLUX_JOB_SIZE")
        num_nodes = variables.required_integer(environ, "FLUX_JOB_NNODES", 1, size)
        variables.require(environ, ("FLUX_JOB_ID",), "flux run started this process", "Do not unset it.")
        return Launch(
            rank=rank,
            world_size=size,
            local_rank=variables.required_integer(environ, "FLUX_TASK_LOCAL_ID"),
            local_world_size={1: size, size: 1}.get(num_nodes),
            node_rank=rank if num_nodes == size else None,
            num_nodes=num_nodes,
            even=num_nodes == size or None,
            identity=variables.text(environ, "FLUX_JOB_ID_PATH") or environ["FLUX_JOB_ID"],
            may_start_siblings=True,
        )

    @functools.cached_property
    def _shell(self) -> pmi.Conversation:
        return pmi.Conversation("Flux")

    def _explain(self, launch: Launch) -> str:
        if launch.is_script:
            return "this is a batch script or a shell, which is one task; put `flux run` before the command for more"
        return "FLUX_TASK_RANK is set"

    def _lets_rank_zero_lead(self, launch: Launch) -> bool:
        return bool(launch.main_address or shutil.which("flux")) or pmi.is_ours_alone()

    def _route(self, launch: Launch, given: Route, deadline: Deadline, listen: Listen) -> Route:
        route = given.with_derived_ports(launch)
        if route.hosts:
            return route
        # A container may lack the command, and `-o pmi=none` takes PMI away.
        if shutil.which("flux") is not None:
            own = replace(route, hosts=(socket.gethostname(),), source="rank 0's own host")
            return own if launch.rank == 0 else _ask_for_rank_zeros_host(route, deadline)
        if variables.text(os.environ, "PMI_FD"):
            return self._shell.route_to_rank_zero(launch, route, deadline, listen)
        return route


def _ask_for_rank_zeros_host(route: Route, deadline: Deadline) -> Route:
    """PMI cannot stand in for a command that fails: every rank would have to take part."""
    job, seconds = os.environ["FLUX_JOB_ID"].strip(), min(_SECONDS_FOR_THE_TASKMAP, deadline.left / 2)
    host, failure = commands.attempt("flux", "job", "taskmap", "--hostname=0", job, seconds=seconds)
    if variables.is_host(host):
        return replace(route, hosts=(host,), source="rank 0's host, from `flux job taskmap`")
    failure = failure or f"`flux job taskmap` printed {host[:200]!r}"
    nodes, second_failure = commands.attempt("flux", "hostlist", job, seconds=min(60, deadline.left + 1))
    if hosts := tuple(filter(variables.is_host, expand_hostlist(nodes)[:_HOSTS_TO_SEARCH])):
        return replace(route, hosts=hosts, source=f"one of the job's first hosts ({failure})")
    raise LaunchError(
        f"Flux did not tell where rank 0 runs: {failure}; {second_failure or '`flux hostlist` named no host'}\n"
        "Set MASTER_ADDR to its host, for every rank."
    )
