"""LSF's jsrun. It may set Open MPI's variables too."""

import os
from dataclasses import replace

from lightning_envs.core import variables
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.launch import Launch
from lightning_envs.core.route import Route
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import hostfile
from lightning_envs.launchers.base import Launcher, Listen

_MARKS = ("LSB_JOBID", "JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_SIZE")
_IDENTITY = ("LSB_JOBID", "LSB_JOBINDEX", "PMIX_NAMESPACE")


class Jsrun(Launcher):
    depth = 50
    command = "jsrun"
    tasks_option = "`jsrun --rs_per_host {}`"
    shown_variables = ("JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_SIZE", "LSB_DJOB_RANKFILE")
    _evidence = "JSM_NAMESPACE_SIZE marks a step of jsrun"
    _rank_variable = "JSM_NAMESPACE_RANK"
    _size_variable = "JSM_NAMESPACE_SIZE"
    _task_variables = ("JSM_NAMESPACE_RANK",)
    _variable_prefixes = ("JSM_", "PMI")

    def read(self, environ: Environ) -> Launch | None:
        if not all(variables.text(environ, name) for name in _MARKS):
            return None
        rank, size = variables.index_and_count(environ, "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE")
        return Launch(
            rank=rank,
            world_size=size,
            local_rank=variables.required_integer(environ, "JSM_NAMESPACE_LOCAL_RANK"),
            local_world_size=variables.integer(environ, "JSM_NAMESPACE_LOCAL_SIZE", 1),
            identity="/".join(environ.get(name, "") for name in _IDENTITY),
            may_start_siblings=True,
        )

    def _route(self, launch: Launch, given: Route, deadline: Deadline, listen: Listen) -> Route:
        route = given.with_derived_ports(launch)
        if route.hosts or not (slots := slots_of_job(os.environ)):
            return route
        # The first line is a launch node at most sites, and a step may skip compute hosts too.
        hosts = hostfile.candidates([*slots[1:], slots[0]], launch.rank // (launch.local_world_size or 1))
        return replace(route, hosts=hosts, source="the first of the job's hosts that were tried")


def slots_of_job(environ: Environ) -> list[str]:
    """One host for each slot. A file is on the first host only, unless the home folder is shared."""
    names = [name for name in ("LSB_DJOB_RANKFILE", "LSB_DJOB_HOSTFILE") if variables.text(environ, name)]
    present = [name for name in names if os.path.exists(environ[name].strip())]
    if present or not (words := environ.get("LSB_MCPU_HOSTS", "").split()):
        return hostfile.slots(environ, [*present, *names][0]) if names else []
    hosts, counts = words[::2], words[1::2]
    are_counts = all(count.isascii() and count.isdecimal() and len(count) < 6 for count in counts)
    if len(hosts) != len(counts) or not are_counts or not all(map(variables.is_host, hosts)):
        raise variables.invalid(environ, "LSB_MCPU_HOSTS", "hosts with their slots, as in 'gpu08 4 gpu09 4'")
    return [host for host, count in zip(hosts, counts, strict=True) for _ in range(int(count))]
