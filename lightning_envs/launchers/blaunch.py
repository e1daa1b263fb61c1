"""LSF's blaunch, which starts a task for each slot or, given `-z` or `-u`, for each host. It does not say which."""

import functools
import os
import socket
from dataclasses import replace

from lightning_envs.core import processes, variables
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.launchers import hostfile, lsf, nodes
from lightning_envs.launchers.base import Launcher

_TASK = "LSF_PM_TASKID"
_SECONDS_FOR_A_NEIGHBOUR = 3.0


class Blaunch(Launcher):
    # What runs inside it inherits the task id, and so do scripts that set the ranks by hand.
    depth = 2
    command = "blaunch"
    tasks_option = '`bsub -R "span[ptile={}]"`'
    shown_variables = ("LSB_MCPU_HOSTS", "LSB_DJOB_RANKFILE", "LSB_DJOB_HOSTFILE")
    _evidence = f"{_TASK} is set"
    _task_variables = (_TASK,)
    _variable_prefixes = ("LSF_PM_",)

    def read(self, environ: Environ) -> Launch | None:
        if not (variables.text(environ, _TASK) and variables.text(environ, "LSB_JOBID")):
            return None
        rank = variables.required_integer(environ, _TASK, 1) - 1
        if not (slots := lsf.slots_of_job(environ)):
            raise LaunchError("blaunch started this process, but LSB_MCPU_HOSTS is not set.\nDo not unset it.")
        tasks = self._hosts_by_rank(environ, rank, slots)
        identity = f"{environ['LSB_JOBID']}/{environ.get('LSB_JOBINDEX', '')}"
        host, hosts = tasks[rank], list(dict.fromkeys(tasks))
        return replace(
            nodes.describe(environ, rank, len(tasks), tasks[0], None, identity),
            local_rank=tasks[:rank].count(host),
            local_world_size=tasks.count(host),
            node_rank=hosts.index(host),
            num_nodes=len(hosts),
            even=len(tasks) == len(hosts) or None,
        )

    def _hosts_by_rank(self, environ: Environ, rank: int, slots: list[str]) -> list[str]:
        hosts = list(dict.fromkeys(slots))
        is_listed, said = any(map(hostfile.is_here, hosts)), variables.integer(environ, "WORLD_SIZE", 1)
        fitting = [
            each for each in (slots, hosts) if rank < len(each) and (hostfile.is_here(each[rank]) or not is_listed)
        ]
        if not fitting:
            raise LaunchError(
                f"blaunch started task {rank + 1} on {socket.gethostname()}, which is not the job's slot or host of "
                "that number.\nGive blaunch all of the job's hosts in their order, or none. If the tasks are separate "
                "runs, set LIGHTNING_ENVS=independent."
            )
        if len(fitting) == 1 or said in (len(slots), len(hosts)):
            return hosts if said == len(hosts) and hosts in fitting else fitting[0]
        return slots if slots.count(slots[rank]) == 1 or self._has_neighbour else hosts

    @functools.cached_property
    def _has_neighbour(self) -> bool:
        """Tell whether another task of this job runs on this host."""
        job, patience = ("LSB_JOBID", "LSB_JOBINDEX"), Deadline(_SECONDS_FOR_A_NEIGHBOUR)
        while not patience.passed:
            for environ in (process.environ for process in processes.on_this_host()):
                is_another = environ.get(_TASK) not in (None, os.environ.get(_TASK))
                if is_another and all(environ.get(name) == os.environ.get(name) for name in job):
                    return True
            patience.pause(0.1)
        return False
