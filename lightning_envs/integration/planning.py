"""While a Trainer or Fabric is built: choose the environment, and fill in what the script left unsaid."""

import os
import sys
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from lightning_envs.api import guarding
from lightning_envs.core import plugins, processes, roles, variables
from lightning_envs.core.deadline import DEFAULT_SECONDS, timeout_seconds
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.core.log import log
from lightning_envs.integration import environments, shape
from lightning_envs.integration.base_environment import LaunchEnvironment
from lightning_envs.integration.compat.connector import Connector
from lightning_envs.rendezvous import gpus
from lightning_envs.runs import membership
from lightning_envs.session import session


@dataclass
class Arrangement:
    """Kept on the strategy. A strategy without one is left to Lightning."""

    environment: LaunchEnvironment
    request: shape.Request
    plan: shape.Plan
    # This process sees fewer GPUs than its node has tasks, so its index is not its local rank.
    sees_few_gpus: bool = False
    # Set by the pre-emption callback, and cleared again unless all ranks have it.
    handles_preemption: bool = False


def arrange(connector: Connector) -> Arrangement | None:
    passed = connector.environment
    if connector.uses_xla or not (passed is None or isinstance(passed, LaunchEnvironment)):
        return None
    if passed is None and (found := session().detect_for_all(session().registered.find)) is not None:
        _, connector.environment = found
        return None
    if passed is None and (connector.strategy is shape.Strategy.SINGLE or _asks_for_one_device(connector)):
        # It will not use the launcher's variables, so their faults cannot stop it. Faults in our own can.
        session().launchers.mode()
        try:
            session().launch()
        except LaunchError as error:
            session().warn_once(f"This Trainer runs alone on one device, as it asked to. The launch is broken: {error}")
            return None
    launch = session().detect_for_all(session().launch if passed is None else session().requested_launch)
    wants_ours = passed is not None or (launch.launcher is None and _is_guarded_alone(connector))
    if launch.left_to_lightning and not (wants_ours and launch.launcher is None):
        if passed is not None:
            connector.environment = None
        elif launch.launcher is None:
            _mention_hidden_launchers()
        return None
    if passed is None and _spawns_one_child_as_in_stock(connector, launch):
        return None
    environment = passed or _class_for(launch.launcher)()
    is_foreign = not isinstance(environment, LaunchEnvironment)
    with session().telling_the_others(launch):
        arrangement = _arrange(connector, LaunchEnvironment() if is_foreign else environment)
    if is_foreign:
        # It gets the shape, and then speaks to Lightning for itself.
        connector.environment = environment
        return None
    return arrangement


def _is_guarded_alone(connector: Connector) -> bool:
    """Tell whether a process that no launcher of ours started is still to be saved and resumed."""
    if session().launchers.hidden():
        return False
    if guarding.is_asked_for():
        return True
    if roles.is_worker_of_a_server() or session().job() is None:
        return False
    # Lightning's recipe needs no NODE_RANK on the first node, and mpi4py knows launchers that we do not.
    is_by_hand = connector.num_nodes is not None and variables.text(os.environ, "MASTER_ADDR")
    return not is_by_hand and variables.text(os.environ, "LOCAL_RANK") is None and not connector.stock_finds_mpi()


def _spawns_one_child_as_in_stock(connector: Connector, launch: Launch) -> bool:
    """Every spawned child takes its task's rank, which is right only where there is one."""
    return (
        connector.strategy is shape.Strategy.SPAWN
        and connector.num_nodes == launch.world_size
        and (connector.devices or connector.accelerator.auto_device_count()) == 1
        and connector.stock_would_follow(_class_for(launch.launcher))
    )


def _asks_for_one_device(connector: Connector) -> bool:
    return connector.strategy is None and connector.num_nodes is None and connector.devices == 1


def _class_for(launcher: str | None) -> Any:
    installed = session().plugins
    is_outside = session().launchers.is_outside(launcher or "")
    for entry in installed.entries[plugins.ENVIRONMENTS]:
        matches = entry.name.lower() == launcher and plugins.is_ours(entry) != is_outside
        if matches and (cls := installed.load(entry, "ClusterEnvironment")) is not None:
            return cls
    # There is no metadata if the package is only on PYTHONPATH.
    environments.register()
    return LaunchEnvironment if is_outside else environments.of_launcher(launcher)


def check_gpus(launch: Launch, request: shape.Request) -> None:
    gpus.check_enough(launch, request.visible, session().scheduler())
    if request.strategy is shape.Strategy.DEEPSPEED:
        raise LaunchError(
            f"This task sees {request.visible} of the GPUs for its node's {launch.local_world_size} tasks, and "
            "DeepSpeed needs all of them visible.\nUse `--gpus-per-node` instead of `--gpus-per-task` or `--gpu-bind`."
        )


def _arrange(connector: Connector, environment: LaunchEnvironment) -> Arrangement | None:
    launch = environment._task()
    launcher = session().launchers.of(launch)
    request = shape.Request(
        connector.devices,
        connector.num_nodes,
        connector.strategy,
        names_environment=connector.environment is not None,
        visible=connector.accelerator.auto_device_count(),
        in_helper=session().launchers.is_helper(launch),
        in_a_trial=roles.is_in_a_trial(),
        in_a_trainer=bool(session().running),
        has_one_device=connector.uses_mps,
        under_submitit=_is_submitted_function(),
    )
    strategy_seconds = connector.timeout.total_seconds() if connector.timeout else 0
    environment._default_timeout = max(DEFAULT_SECONDS, strategy_seconds)
    environment._siblings = 1
    timeout_seconds()  # A bad value is reported now, not at the first wait.

    plan = shape.decide(launch, launcher, request)
    if launch.world_size == 1 and request.strategy is shape.Strategy.SPAWN:
        # The children get a pickled environment, and only Lightning's own learns their ranks.
        connector.environment = connector.stock_local_environment()
        return None
    if plan.alone:
        _explain_alone(launch, request)
    elif plan.devices is None or (launch.may_start_siblings and None in (launch.node_rank, launch.num_nodes)):
        launch = environment._meet().launch
        plan = shape.decide(launch, launcher, request)
    environment._siblings = plan.siblings
    connector.environment = environment
    arrangement = Arrangement(environment, request, plan)
    if plan.alone or launch.world_size == 1:
        return arrangement

    devices = plan.devices or 1
    connector.set_shape(devices, plan.num_nodes)
    if connector.uses_gpus and plan.siblings == 1 and request.visible < devices and not connector.names_its_devices:
        # Gloo lets processes share a GPU.
        if connector.backend != "gloo":
            check_gpus(launch, request)
        connector.use_one_gpu_for_all(launch.local_rank % request.visible, devices)
        arrangement.sees_few_gpus = True
    return arrangement


def _is_submitted_function() -> bool:
    """A script that a submitted function starts inherits submitit's variable, but can be started again."""
    if not os.environ.get("SUBMITIT_EXECUTOR"):
        return False
    main = getattr(sys.modules["__main__"].__spec__, "name", "")
    return main.startswith("submitit.") or not any(
        "submitit.core._submit" in parent.read("cmdline") for _, parent in processes.lineage()
    )


def _explain_alone(launch: Launch, request: shape.Request) -> None:
    trained_together = launch.has_siblings or membership.recall() is not None or dist.is_initialized()
    if launch.rank == 0 and not trained_together and not request.in_a_trainer:
        fix = 'accelerator="cpu"' if request.has_one_device else 'strategy="ddp"'
        session().warn_once(
            f"{launch.world_size} processes were launched, but each will train alone on one device. To train them as "
            f"one job, pass {fix} and leave out `devices`. If they are separate runs, set "
            "LIGHTNING_ENVS=independent."
        )


def _mention_hidden_launchers() -> None:
    for name, reason in session().launchers.hidden().items():
        is_second_task = os.environ.get(session().launchers.all()[name]._rank_variable or "") == "1"
        if is_second_task and not roles.is_worker_of_a_server():
            log.warning(
                "The tasks of this step will not be joined: %s. Set LIGHTNING_ENVS=%s to train them as one job.",
                reason,
                name,
            )
