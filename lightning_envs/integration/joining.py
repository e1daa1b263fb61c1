"""When a Trainer or Fabric starts: meet the other ranks, and check that they make one job."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from lightning_envs.core import fingerprint, program, settings, variables
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.integration import planning, shape
from lightning_envs.integration.base_environment import LaunchEnvironment
from lightning_envs.integration.compat import launching
from lightning_envs.launchers import lightning, siblings
from lightning_envs.rendezvous import gpus, group
from lightning_envs.runs import membership
from lightning_envs.session import session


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
    marks = session().launchers.task_marks(os.environ)
    if num_nodes > 1 or not parent.left_to_lightning or any(marks) or "RANK" in os.environ:
        os.environ[settings.PARENT] = siblings.write(parent, marks)
    try:
        yield
    finally:
        os.environ.pop(settings.PARENT, None)


def correct_shape(strategy: Any, arrangement: planning.Arrangement) -> None:
    """Hold the rendezvous, and decide again now that the whole layout is known."""
    rendezvous = arrangement.environment._meet()
    launch, request = rendezvous.launch, arrangement.request
    plan = shape.decide(launch, session().launchers.of(launch), request)
    for owner in (strategy, strategy.launcher):
        if hasattr(owner, "num_nodes"):
            owner.num_nodes = plan.num_nodes
    if strategy.root_device.type == "cuda":
        index = group.choose_gpu(rendezvous, request.visible, arrangement.environment._deadline())
        if arrangement.sees_few_gpus:
            strategy.parallel_devices = [torch.device("cuda", index)] * len(strategy.parallel_devices)
        if request.visible != plan.devices:
            launching.fill_in_mesh(strategy, plan.num_nodes, plan.devices or 1)


def agree_on_group(strategy: Any, arrangement: planning.Arrangement) -> None:
    rendezvous = arrangement.environment._meet()
    launch = rendezvous.launch
    group.check_existing(launch)
    alike = None
    if arrangement.plan.inferred and session().launchers.of(launch)._starts_sweeps:
        alike = {"numeric hyperparameters": group.summarise(fingerprint.numbers(getattr(strategy, "model", None)))}
        # Under Hydra, Lightning gives its children arguments of their own.
        if not launch.has_siblings or launch.local_rank == 0:
            script, *arguments = program.command_line() or [""]
            alike = {"command lines": group.summarise([os.path.basename(script), *arguments]), **alike}
    uses_nccl = strategy.root_device.type == "cuda" and "nccl" in (
        getattr(strategy, "process_group_backend", None) or "nccl"
    )
    gpu = gpus.hardware_name(strategy.root_device.index) if uses_nccl else None
    intent = group.Intent(gpu=gpu, alike=alike, handles_preemption=arrangement.handles_preemption)
    arrangement.handles_preemption = group.agree(rendezvous, intent, arrangement.environment._deadline())
    group.export_address(launch)
    membership.remember(launch, rendezvous.run_id, has_met=True)
    if launch.rank == 0 and launch.launcher and session().first_time(rendezvous.nonce):
        group.announce(launch)


def remember_foreign_group(environment: Any) -> None:
    """Under an environment that is not ours, the helpers and spawned workers still need the true rank."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    with contextlib.suppress(LaunchError):
        launch = session().launch()
        rank, world_size = dist.get_rank(), dist.get_world_size()
        place = launch
        if launch.provisional or (launch.rank, launch.world_size) != (rank, world_size):
            place = lightning.stock_place(rank, world_size, environment.local_rank(), None, None)
        if place.left_to_lightning:
            address, port = variables.main_address(os.environ), variables.main_port(os.environ)
            membership.remember(replace(place, main_address=address, main_port=port), session().known_run_id(launch))


def _agree_on_siblings(environment: LaunchEnvironment, count: int) -> tuple[Launch, str]:
    with session().telling_the_others(environment._task()):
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
