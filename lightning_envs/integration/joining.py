"""When a Trainer or Fabric starts: meet the other ranks, and check that they make one job."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from lightning_envs.core import fingerprint, gpus, membership, processes, variables
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.integration import planning, private, shape
from lightning_envs.integration.base_environment import LaunchEnvironment
from lightning_envs.launchers import detection, lightning
from lightning_envs.rendezvous import group, roll_call
from lightning_envs.runs import handover

# Under these, people start sweeps as well as jobs.
_LAUNCHERS_OF_SWEEPS = ("slurm", "openmpi", "mpich")


@contextlib.contextmanager
def starting_siblings(environment: Any, count: int, num_nodes: int) -> Iterator[None]:
    """Surround Lightning's start of its children with a note that tells them their place."""
    if isinstance(environment, LaunchEnvironment):
        parent, run_id = _agree_on_siblings(environment, count)
    else:
        parent, run_id = _parent_under_stock_environment(environment, count, num_nodes), None
    parent = replace(parent, main_address=environment.main_address, main_port=environment.main_port)
    # Lightning exports it next. Remembered now, this process does not take the note for its own.
    os.environ["MASTER_PORT"] = str(parent.main_port)
    membership.remember(parent, run_id)
    # Lightning's own variables are enough for one node with no launcher, and then we add none.
    needs_note = num_nodes > 1 or not parent.left_to_lightning or any(lightning.task_marks(os.environ))
    if needs_note or "RANK" in os.environ:
        os.environ[lightning.PARENT] = lightning.describe_parent(os.environ, parent)
    try:
        yield
    finally:
        os.environ.pop(lightning.PARENT, None)


def correct_shape(strategy: Any, arrangement: planning.Arrangement) -> None:
    """Hold the rendezvous, and decide again now that the whole layout is known."""
    rendezvous = arrangement.environment._meet()
    launch, request = rendezvous.launch, arrangement.request
    plan = shape.decide(launch, request)
    private.correct_num_nodes(strategy, plan.num_nodes)
    if arrangement.sees_few_gpus:
        index = gpus.device_index(launch, request.visible, rendezvous.place_among_sharers)
        strategy.parallel_devices = [torch.device("cuda", index)] * len(strategy.parallel_devices)


def agree_on_group(strategy: Any, arrangement: planning.Arrangement) -> None:
    rendezvous = arrangement.environment._meet()
    launch = rendezvous.launch
    group.check_existing(launch)
    alike = None
    if arrangement.plan.inferred and launch.launcher in _LAUNCHERS_OF_SWEEPS:
        alike = {"numeric hyperparameters": group.summarise(fingerprint.numbers(getattr(strategy, "model", None)))}
        # Under Hydra, Lightning gives its children arguments of their own.
        if not launch.has_siblings or launch.local_rank == 0:
            script, *arguments = processes.command_line() or [""]
            alike = {"command lines": group.summarise([os.path.basename(script), *arguments]), **alike}
    gpu = gpus.hardware_name(strategy.root_device.index) if private.uses_nccl(strategy) else None
    intent = group.Intent(gpu=gpu, alike=alike, handles_preemption=arrangement.handles_preemption)
    arrangement.handles_preemption = group.agree(rendezvous, intent, arrangement.environment._deadline())
    group.enter(rendezvous)
    group.announce(rendezvous)


def remember_foreign_group(environment: Any) -> None:
    """Under an environment that is not ours, the helpers and spawned workers still need the true rank."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    with contextlib.suppress(LaunchError):
        launch = detection.current()
        rank, world_size = dist.get_rank(), dist.get_world_size()
        place = launch
        if launch.provisional or (launch.rank, launch.world_size) != (rank, world_size):
            place = lightning.stock_place(rank, world_size, environment.local_rank(), None, None)
        if place.left_to_lightning:
            address, port = variables.main_address(os.environ), variables.main_port(os.environ)
            membership.remember(replace(place, main_address=address, main_port=port), handover.known_run_id(launch))


def _agree_on_siblings(environment: LaunchEnvironment, count: int) -> tuple[Launch, str]:
    with roll_call.telling_the_others(environment._task()):
        rendezvous = environment._meet()
        if count == 1:
            return rendezvous.launch, rendezvous.run_id
        parent = replace(rendezvous.launch, identity=rendezvous.nonce).with_siblings(count)
        group.check_existing(parent)
        group.agree(rendezvous, group.Intent(siblings=count), environment._deadline())
    return parent, rendezvous.run_id


def _parent_under_stock_environment(environment: Any, count: int, num_nodes: int) -> Launch:
    node_rank = environment.node_rank()
    # A NODE_RANK beyond num_nodes is for Lightning to judge.
    return lightning.stock_place(node_rank * count, max(num_nodes, node_rank + 1) * count, 0, count, node_rank)
