"""A Volcano job with the `pytorch` plugin, or with the `svc` and `env` plugins and their lists of hosts."""

import socket

from lightning_envs.core import variables
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import hostfile, nodes, preset
from lightning_envs.launchers.base import Launcher
from lightning_envs.schedulers import kubernetes


class Volcano(Launcher):
    depth = 4
    command = "Volcano"
    nodes_option = "{} replicas in all"
    shown_variables = ("VC_TASK_INDEX",)
    _formerly = "preset"
    _evidence = "Volcano's lists of hosts are set"
    _task_variables = _variable_prefixes = ()
    _sets_rank = True

    def read(self, environ: Environ) -> Launch | None:
        names = kubernetes.volcano_host_lists(environ)
        if not names or nodes.is_inside_another(environ):
            return None
        if variables.text(environ, "RANK"):
            return preset.Preset().read(environ)
        # The workers of the `mpi` plugin run only sshd.
        if "VC_MPIMASTER_HOSTS" in names or variables.text(environ, "MPI_HOST"):
            return None
        hosts: list[str] = []
        for name in names:
            if not nodes.are_hosts(of_task := environ[name].replace(",", " ").split()):
                raise variables.invalid(environ, name, "host names with commas between")
            hosts += of_task
        ordered = nodes.main_first(environ, hosts)
        rank = ordered.index(hosts[_own_index(environ, hosts, len(names))])
        return nodes.describe(environ, rank, len(hosts), ordered[0], None, ordered[0])


def _own_index(environ: Environ, hosts: list[str], tasks: int) -> int:
    """Volcano's index counts within a task, and does not say which."""
    if tasks == 1 and (index := variables.integer(environ, "VC_TASK_INDEX", 0, len(hosts) - 1)) is not None:
        return index
    own = hostfile.short(variables.text(environ, "HOSTNAME") or "")
    for index, host in enumerate(hosts):
        if hostfile.is_here(host) or hostfile.short(host) == own:
            return index
    raise LaunchError(
        f"This pod's name, {socket.gethostname()}, is in none of Volcano's lists of hosts.\n"
        "Add the `pytorch` plugin to the job, which gives each pod its RANK."
    )
