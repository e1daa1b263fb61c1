"""Slurm. The step is the launch; the job is only its allocation."""

import re
from dataclasses import dataclass

from lightning_envs.core import variables
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.launchers.hostlist import first_host

# Higher ids, or negative ones, mark the batch script and other steps that are not launches.
_LAST_ORDINARY_STEP = 0xFFFFFFF0
_TASK_COUNT = re.compile(r"([1-9][0-9]{0,8})(?:\(x([1-9][0-9]{0,8})\))?")


@dataclass(frozen=True)
class Job:
    """A job or an array task, which keeps its name when it is requeued."""

    name: str
    restarts: int


def read_job(environ: Environ) -> Job | None:
    job_id = variables.integer(environ, "SLURM_JOB_ID", highest=2**64)
    if job_id is None:
        return None
    array = variables.integer(environ, "SLURM_ARRAY_JOB_ID", highest=2**64)
    task = variables.integer(environ, "SLURM_ARRAY_TASK_ID")
    name = str(job_id) if array is None or task is None else f"{array}_{task}"
    return Job(name, variables.integer(environ, "SLURM_RESTART_COUNT") or 0)


def is_escaped(environ: Environ) -> bool:
    """Tell the two ways in which people hide Slurm from Lightning."""
    ntasks_deleted = variables.text(environ, "SLURM_NTASKS") is None and any(
        variables.text(environ, name) for name in ("SLURM_NPROCS", "SLURM_STEP_NUM_TASKS")
    )
    return ntasks_deleted or variables.text(environ, "SLURM_JOB_NAME") == "interactive"


def read(environ: Environ) -> Launch | None:
    """Describe this process, or return None if it is not in a Slurm allocation."""
    in_allocation = any(
        variables.text(environ, name) for name in ("SLURM_JOB_NODELIST", "SLURM_NTASKS", "SLURM_STEP_NUM_TASKS")
    )
    if not in_allocation or (job := read_job(environ)) is None:
        return None
    step = _step(environ)
    address, port = variables.main_address(environ), variables.main_port(environ)
    identity = f"slurm/{job.name}/{job.restarts}/{step}"
    if step is None or variables.text(environ, "SLURM_PTY_PORT"):
        # A batch script or a terminal: whatever the counts say, no other task will come.
        return Launch("slurm", main_address=address, main_port=port, identity=identity)

    rank, world_size = variables.index_and_count(environ, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    node_rank, num_nodes = variables.index_and_count(environ, "SLURM_NODEID", "SLURM_STEP_NUM_NODES", world_size)
    variables.require(
        environ, ("SLURM_STEP_NODELIST", "SLURM_STEP_TASKS_PER_NODE"), "srun started this process", "Do not unset it."
    )
    counts = _task_counts(environ, world_size)
    return Launch(
        "slurm",
        rank,
        world_size,
        variables.required_integer(environ, "SLURM_LOCALID"),
        _tasks_on_node(environ, counts, node_rank),
        node_rank=node_rank,
        num_nodes=num_nodes,
        even=len({count for count, _ in counts}) == 1,
        main_address=address,
        main_port=port,
        identity=identity,
        hostlist=_hostlist(environ),
        node_name=variables.text(environ, "SLURMD_NODENAME"),
        may_start_siblings=True,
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
