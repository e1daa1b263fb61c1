"""Which of the visible GPUs belongs to this process."""

import os

from lightning_envs.core import variables
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ
from lightning_envs.schedulers.base import Scheduler

VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


def visibility(environ: Environ) -> str:
    """The lists that hide GPUs from this process. They hold numbers, UUIDs or MIG names."""
    lists = (variables.text(environ, name) for name in VISIBILITY_VARIABLES)
    return ";".join(dict.fromkeys(entries for entries in lists if entries))


def check_enough(launch: Launch, visible: int, scheduler: Scheduler) -> None:
    """Raise if the node's tasks outnumber its GPUs. Where binding hides the count, the rendezvous finds out."""
    tasks = launch.local_world_size or 1
    if visible >= tasks:
        return
    gpus = visible
    if visibility(os.environ):
        on_node = scheduler._gpus_on_node(os.environ)
        if scheduler._binds_gpus(os.environ) or (visible == 1 and on_node is None):
            return
        gpus = max(visible, on_node or 0)
    if gpus < tasks:
        raise LaunchError(
            f"This node runs {tasks} processes, but has only {gpus} GPU{'s' * (gpus != 1)} for them.\n"
            f"Start {gpus} on each node, or ask for {tasks} GPUs (under Slurm, `--gpus-per-node={tasks}`)."
        )


def device_index(launch: Launch, visible: int, place_among_sharers: int) -> int:
    """Tasks that see only some of the node's GPUs divide those among the tasks that see the same ones."""
    if visible >= (launch.local_world_size or 1):
        return launch.local_rank
    return place_among_sharers % visible


def visible_hardware(launch: Launch, visible: int) -> list[str]:
    """With device cgroups, tasks that see different GPUs all call them 0,1. Only UUIDs tell. This starts CUDA."""
    import torch

    if not 1 < visible < (launch.local_world_size or 1) or not torch.cuda.is_available():
        return [visibility(os.environ)]
    torch.cuda.init()
    return [hardware_name(index) for index in range(visible)]


def hardware_name(index: int) -> str:
    """Name a GPU so that two processes agree, whatever each calls it. This starts CUDA."""
    import torch

    entries = [entry.strip() for entry in visibility(os.environ).split(";")[0].split(",")]
    entry = entries[index] if entries[0] and index < len(entries) else str(index)
    # All MIG instances of a card report the card's UUID.
    if entry.startswith("MIG-") or not torch.cuda.is_initialized():
        return entry
    properties = torch.cuda.get_device_properties(index)
    # Some AMD cards report no UUID of their own.
    return f"GPU-{properties.uuid} on bus {getattr(properties, 'pci_bus_id', '?')}"
