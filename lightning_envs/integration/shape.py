"""The launch against `devices` and `num_nodes`: a pure function, in the order of the table in docs/shapes.md."""

import math
from dataclasses import dataclass
from enum import Enum

from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.launchers.base import Launcher


class Strategy(Enum):
    DDP = "DDP"
    SPAWN = "a spawn or fork strategy"
    FSDP = "FSDP"
    DEEPSPEED = "DeepSpeed"
    MODEL_PARALLEL = "model parallel"
    # One process by nature, such as `single_device` or `dp`.
    SINGLE = "single"


@dataclass(frozen=True)
class Request:
    """What the script says. `None` is a default, which counts as unsaid."""

    devices: int | None = None
    num_nodes: int | None = None
    strategy: Strategy | None = None
    names_environment: bool = False
    # What `devices="auto"` comes to: the visible GPUs, or 1 on the CPU.
    visible: int = 1
    # A rank's own program started this process.
    in_helper: bool = False
    in_a_trial: bool = False
    # Another Trainer is running, perhaps on this rank alone.
    in_a_trainer: bool = False
    # The accelerator has one device for the whole machine, as a Mac's has.
    has_one_device: bool = False
    under_submitit: bool = False


@dataclass(frozen=True)
class Plan:
    # Processes on this node. `None` if only the rendezvous can tell.
    devices: int | None
    num_nodes: int = 1
    # Processes that each task becomes.
    siblings: int = 1
    # This process trains without the launch's other ranks.
    alone: bool = False
    # Stock Lightning would not have joined these tasks, so they might be a sweep.
    inferred: bool = False
    # The script named no strategy, and stock Lightning would not have made one job of this size from its numbers.
    differs_from_stock: bool = False


def decide(launch: Launch, launcher: Launcher, request: Request) -> Plan:
    """What the launch leaves unknown is given the benefit of the doubt, so decide again after the rendezvous."""
    if launch.world_size == 1:
        return _one_task(launcher, request)
    if _stays_alone(request):
        return Plan(request.devices or request.visible, alone=True)
    if request.strategy is Strategy.SPAWN:
        raise LaunchError(
            f"{_seen(launch, launcher)}, but the strategy (ddp_spawn, ddp_fork or ddp_notebook) would start more "
            'from each.\nUse strategy="ddp", or launch a single task.'
        )
    uneven = launch.even is False or launch.world_size % (launch.local_world_size or 1) != 0
    if uneven and request.strategy not in (None, Strategy.DDP):
        raise LaunchError(
            f"{_seen(launch, launcher)}, unevenly, and {request.strategy.value} needs the same number on every "
            f'node.\nLaunch with {launcher.tasks_option.format("N")}, or use strategy="ddp".'
        )
    num_nodes = _num_nodes(launch, launcher, request)
    count = request.devices or request.visible
    # The script's own numbers would have made one job of these tasks in stock Lightning too.
    inferred = request.strategy is None and (request.devices or 0) * (request.num_nodes or 1) != launch.world_size

    one_task_a_node = launch.local_world_size == 1 and num_nodes == launch.world_size
    if launch.may_start_siblings and count > 1 and one_task_a_node:
        _check_can_start_siblings(request, count)
        unsaid = request.strategy is None and request.num_nodes is None
        return Plan(count, num_nodes, siblings=count, inferred=unsaid, differs_from_stock=unsaid)
    if request.devices is not None and launch.local_world_size not in (None, request.devices):
        # Under MPI, this node cannot tell yet whether all others run one task too.
        undecided = launch.may_start_siblings and launch.local_world_size == 1 and launch.num_nodes is None
        if not undecided:
            raise LaunchError(
                f"{_seen(launch, launcher)}, {launch.local_world_size} of them on this node, but the script "
                f"has devices={request.devices}.\nRemove devices, or launch with "
                f"{launcher.tasks_option.format(request.devices)}."
            )
    differs = inferred and count * (request.num_nodes or 1) != launch.world_size
    return Plan(launch.local_world_size or request.devices, num_nodes, inferred=inferred, differs_from_stock=differs)


def _one_task(launcher: Launcher, request: Request) -> Plan:
    if request.num_nodes is not None:
        option = launcher.nodes_option.format(request.num_nodes)
        raise LaunchError(
            f"This is the only process of its launch, but the script has num_nodes={request.num_nodes}.\n"
            f"Remove num_nodes, or launch with {option}.{launcher._hint_for_one_task}"
        )
    count = request.devices or request.visible
    if request.strategy is Strategy.SINGLE:
        return Plan(count)
    if request.strategy is not Strategy.SPAWN:
        _check_can_start_siblings(request, count)
    return Plan(count, siblings=count)


def _stays_alone(request: Request) -> bool:
    if request.strategy is not None or request.num_nodes is not None or request.names_environment:
        return request.strategy is Strategy.SINGLE
    # Here the other ranks are not running the same Trainer, so a default that comes to one device is left at that.
    on_its_own = request.in_helper or request.in_a_trial or request.in_a_trainer or request.has_one_device
    return request.devices == 1 or (on_its_own and (request.devices or request.visible) == 1)


def _num_nodes(launch: Launch, launcher: Launcher, request: Request) -> int:
    here = launch.local_world_size or request.devices or 1
    if request.num_nodes is None:
        return launch.num_nodes or math.ceil(launch.world_size / here)
    most = launch.world_size - (launch.local_world_size or 1) + 1
    if launch.num_nodes not in (None, request.num_nodes) or request.num_nodes > most:
        option = launcher.nodes_option.format(request.num_nodes)
        raise LaunchError(
            f"{_seen(launch, launcher)}, but the script has num_nodes={request.num_nodes}.\n"
            f"Remove num_nodes, or launch with {option}."
        )
    return request.num_nodes


def _check_can_start_siblings(request: Request, count: int) -> None:
    if count > 1 and request.under_submitit:
        raise LaunchError(
            f"submitit started one task on this node for {count} devices, and Lightning cannot start a submitted "
            f"function again.\nSubmit with tasks_per_node={count}, or pass devices=1."
        )


def _seen(launch: Launch, launcher: Launcher) -> str:
    nodes = f" on {launch.num_nodes} node{'s' * (launch.num_nodes != 1)}" if launch.num_nodes else ""
    if not launcher._ranks_by_hand:
        return f"{launcher.command or launch.launcher} started {launch.world_size} tasks{nodes}"
    return f"The launch has {launch.world_size} processes{nodes}"
