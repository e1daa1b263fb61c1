"""Slurm's srun. The step is the launch; the job is only its allocation."""

import contextlib
import functools
import os
import re
from dataclasses import replace

from lightning_envs.core import processes, variables
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch, alone
from lightning_envs.core.route import Route, derive_ports
from lightning_envs.core.variables import Environ
from lightning_envs.launchers.base import Launcher, Listen
from lightning_envs.launchers.hostlist import first_host
from lightning_envs.schedulers.slurm import Slurm

# Higher ids, or negative ones, mark the batch script and other steps that are not launches.
_LAST_ORDINARY_STEP = 0xFFFFFFF0
# Lightning ignores a job of this name, so people use it to run tasks apart. The second is a note of our own.
_ESCAPE, _NAMED_BY_SALLOC = "interactive", "named by salloc"
_COUNT = re.compile("[0-9]{1,9}")
_TASK_COUNT = re.compile(r"([1-9][0-9]{0,8})(?:\(x([1-9][0-9]{0,8})\))?")


class Srun(Launcher):
    depth = 10
    command = "srun"
    nodes_option = "`srun --nodes={}`"
    tasks_option = "`srun --ntasks-per-node={}`"
    shown_variables = (
        *("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST"),
        "SLURM_STEP_TASKS_PER_NODE",
    )
    _rank_variable = "SLURM_PROCID"
    _size_variable = "SLURM_STEP_NUM_TASKS"
    _task_variables = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID")
    _variable_prefixes = ("SLURM", "SRUN_")
    _hint_for_one_task = " A batch script or a shell is one task: put `srun` before the command."

    def read(self, environ: Environ) -> Launch | None:
        marks = ("SLURM_STEP_NUM_TASKS", "SLURM_JOB_NODELIST", "SLURM_NTASKS")
        if not any(variables.text(environ, name) for name in marks) or (job := Slurm().read(environ)) is None:
            return None
        step = _step(environ)
        identity = f"{job.name}/{job.attempt}/{step}"
        if step is None or variables.text(environ, "SLURM_PTY_PORT"):
            # A batch script or a terminal: whatever the counts say, no other task will come.
            return alone(identity=identity, is_script=True)

        rank, world_size = variables.index_and_count(environ, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
        node_rank, num_nodes = variables.index_and_count(environ, "SLURM_NODEID", "SLURM_STEP_NUM_NODES", world_size)
        names = ("SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE")
        variables.require(environ, names, "srun started this process", "Do not unset it.")
        counts = _task_counts(environ, world_size)
        return Launch(
            rank=rank,
            world_size=world_size,
            local_rank=variables.required_integer(environ, "SLURM_LOCALID"),
            local_world_size=_tasks_on_node(environ, counts, node_rank),
            node_rank=node_rank,
            num_nodes=num_nodes,
            even=len({count for count, _ in counts}) == 1,
            identity=identity,
            hostlist=_hostlist(environ),
            node_name=variables.text(environ, "SLURMD_NODENAME"),
            may_start_siblings=True,
        )

    def _observe(self, environ: Environ) -> Environ:
        if not variables.text(environ, "SLURM_STEP_NUM_TASKS"):
            return environ
        corrections = {}
        if self._is_batch_script(environ):
            # It was submitted from inside a step, and has that step's variables.
            corrections["SLURM_STEP_ID"] = "-5"
        if variables.text(environ, "SLURM_PTY_PORT") and not self._may_be_in_terminal_shell:
            corrections["SLURM_PTY_PORT"] = ""
        is_of_several = variables.text(environ, "SLURM_STEP_NUM_TASKS") != "1"
        if is_of_several and variables.text(environ, "SLURM_JOB_NAME") == _ESCAPE and self._was_named_by_salloc:
            corrections[_NAMED_BY_SALLOC] = "1"
        return {**environ, **corrections} if corrections else environ

    @functools.cached_property
    def _task_and_daemon(self) -> tuple[processes.Process, processes.Process] | None:
        """A container, or /proc mounted with hidepid, hides the daemon."""
        return next((pair for pair in processes.lineage() if pair[1].read("comm").strip() == "slurmstepd"), None)

    def _is_batch_script(self, environ: Environ) -> bool:
        if self._task_and_daemon is not None:
            return f"[{environ.get('SLURM_JOB_ID')}.batch]" in self._task_and_daemon[1].read("cmdline")
        of_job = variables.text(environ, "SLURM_JOB_NUM_NODES") or ""
        of_step = variables.text(environ, "SLURM_STEP_NUM_NODES") or ""
        is_comparable = _COUNT.fullmatch(of_job) and _COUNT.fullmatch(of_step) and "SLURM_HET_SIZE" not in environ
        return bool(is_comparable) and int(of_job) < int(of_step)

    @property
    def _may_be_in_terminal_shell(self) -> bool:
        """SLURM_PTY_PORT also reaches the steps started from a terminal, and every task of `srun --pty python`."""
        if self._task_and_daemon is None:
            # The daemon always sets this, so without it there are only the variables to go by.
            return "SLURM_TASK_PID" not in os.environ or processes.Process(os.getpid()).has_terminal
        task = self._task_and_daemon[0]
        return task.has_terminal and task.pid != os.getpid()

    @functools.cached_property
    def _was_named_by_salloc(self) -> bool:
        # The script itself may have set the name.
        if processes.Process(os.getpid()).environ.get("SLURM_JOB_NAME") != _ESCAPE:
            return False
        with contextlib.suppress(LaunchError):
            return (job := Slurm().read(os.environ)) is not None and Slurm().was_named_by_salloc(job)
        return False

    def _why_hidden(self, environ: Environ) -> str | None:
        if not variables.text(environ, "SLURM_JOB_ID"):
            return None
        ntasks_deleted = variables.text(environ, "SLURM_NTASKS") is None and any(
            variables.text(environ, name) for name in ("SLURM_NPROCS", "SLURM_STEP_NUM_TASKS")
        )
        is_named_so = variables.text(environ, "SLURM_JOB_NAME") == _ESCAPE and _NAMED_BY_SALLOC not in environ
        return f'the job is named "{_ESCAPE}", or SLURM_NTASKS is unset' if ntasks_deleted or is_named_so else None

    def _explain(self, launch: Launch) -> str:
        if launch.is_script:
            return "this is a batch script or a terminal, which is one task; put `srun` before the command for more"
        return "SLURM_STEP_NUM_TASKS marks a step of srun"

    def _route(self, launch: Launch, given: Route, deadline: Deadline, listen: Listen) -> Route:
        if given.hosts or launch.on_one_host or launch.hostlist is None:
            return given.with_derived_ports(launch)
        # The step's first node always runs a task, though not always rank 0.
        first = first_host(launch.hostlist)
        on_first = launch.node_name == first if launch.node_name else launch.node_rank == 0
        return replace(
            given,
            hosts=(first,),
            source="the first node of the step",
            derived_ports=derive_ports(given.identity),
            hosts_bootstrap=on_first and launch.local_rank == 0,
        )


def _step(environ: Environ) -> int | None:
    if variables.text(environ, "SLURM_STEP_NUM_TASKS") is None:
        return None
    name = "SLURM_STEPID" if variables.text(environ, "SLURM_STEP_ID") is None else "SLURM_STEP_ID"
    step = variables.integer(environ, name, -(2**31), 2**32)
    return step if step is not None and 0 <= step <= _LAST_ORDINARY_STEP else None


def _hostlist(environ: Environ) -> str:
    hostlist = environ["SLURM_STEP_NODELIST"].strip()
    try:
        usable = variables.is_host(first_host(hostlist))
    except LaunchError:
        usable = False
    if not usable:
        raise variables.invalid(environ, "SLURM_STEP_NODELIST", "a host list such as 'gpu[08-11]'")
    return hostlist


def _task_counts(environ: Environ, world_size: int) -> list[tuple[int, int]]:
    """Parse `2(x3),1` into pairs of a task count and the number of nodes that have it."""
    matches = [_TASK_COUNT.fullmatch(part.strip()) for part in environ["SLURM_STEP_TASKS_PER_NODE"].split(",")]
    counts = [(int(match[1]), int(match[2] or 1)) for match in matches if match]
    if len(counts) != len(matches) or sum(count * nodes for count, nodes in counts) != world_size:
        raise variables.invalid(
            environ, "SLURM_STEP_TASKS_PER_NODE", f"counts such as '2(x3),1' that add up to {world_size} tasks"
        )
    return counts


def _tasks_on_node(environ: Environ, counts: list[tuple[int, int]], node_rank: int) -> int:
    # In a heterogeneous step the node id does not index the counts, so the node's own list of ranks comes first.
    if ranks := variables.text(environ, "SLURM_GTIDS"):
        return ranks.count(",") + 1
    for count, nodes in counts:
        node_rank -= nodes
        if node_rank < 0:
            return count
    raise variables.invalid(environ, "SLURM_STEP_TASKS_PER_NODE", "one count for each node of the step")
