"""Attach the package to one of Lightning's packages. Each function here runs around one of Lightning's own."""

import contextlib
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from lightning_envs.api import guarding
from lightning_envs.core import settings
from lightning_envs.core.errors import LaunchError
from lightning_envs.integration import shape
from lightning_envs.integration.compat import launching, patching
from lightning_envs.integration.compat.connector import Connector
from lightning_envs.launchers.detection import NO_LAUNCHER
from lightning_envs.runs import membership
from lightning_envs.session import session

if TYPE_CHECKING:
    from lightning_envs.integration.planning import Arrangement

# The modules that import our environments are imported inside the functions: this file may be loaded while
# an environment's own import is waiting for Lightning's.

_ATTRIBUTE = "_lightning_envs"


def attach(package: str) -> None:
    fabric = "lightning.fabric" if package.startswith("lightning.") else "lightning_fabric"
    if is_attached(package) or (package != fabric and not is_attached(fabric)):
        return
    try:
        launching.wrap_launching(
            package,
            choose_devices=_choose_devices,
            finish_strategy=_finish_strategy,
            start_children=_start_children,
            set_up_environment=_set_up_environment,
            sampler_arguments=_sampler_arguments,
            form_group=_form_group,
            guess_rank=_guess_rank,
            run_trainer=_run_trainer,
        )
    except patching.UnknownLightning as error:
        warn_of_unknown_lightning(error)
        return
    guarding.expect_a_warning()
    if package == fabric and session().launchers.are_loaded():
        _set_early_rank(package)
    elif package == fabric:
        launching.defer_early_rank(package, lambda: _set_early_rank(package))


def _set_early_rank(package: str) -> None:
    # A broken launch is reported when a Trainer is built.
    with contextlib.suppress(LaunchError):
        launch = session().launch()
        if launch is not NO_LAUNCHER:
            launching.set_early_rank(package, launch.rank)


def is_attached(package: str) -> bool:
    return patching.is_wrapped(package, "launching")


def warn_of_unknown_lightning(error: Exception) -> None:
    if session().first_time("unknown Lightning"):
        warnings.warn(
            f"lightning_envs does not know this release of Lightning ({error}), and left it as it is. "
            "Upgrade lightning-envs, or set LIGHTNING_ENVS=off.",
            stacklevel=2,
        )


def arrangement_of(strategy: Any) -> "Arrangement | None":
    return getattr(strategy, _ATTRIBUTE, None)


def _choose_devices(original: Callable[[Any], None], connector: Any) -> None:
    session().latest_arrangement = None
    view = Connector(connector, original)
    has_no_runtime = session().has_no_runtime()
    session().latest_needs_no_callback = has_no_runtime and not settings.is_set(settings.SAVE_EVERY)
    # On a laptop, the rest of the package is never imported.
    if not has_no_runtime or _is_asked_for(view):
        from lightning_envs.integration import planning

        session().latest_arrangement = arrangement = planning.arrange(view)
        setattr(connector, _ATTRIBUTE, arrangement)
    original(connector)


def _is_asked_for(connector: Connector) -> bool:
    return connector.environment is not None or bool(session().registered.entries()) or guarding.is_asked_for()


def _finish_strategy(original: Callable[[Any], None], connector: Any) -> None:
    if (arrangement := arrangement_of(connector)) is not None or arrangement_of(connector.strategy) is not None:
        setattr(connector.strategy, _ATTRIBUTE, arrangement)
    original(connector)
    _check_shards(connector.strategy)


def _start_children(original: Callable[[Any], None], launcher: Any) -> None:
    from lightning_envs.integration import joining

    with joining.starting_siblings(launcher.cluster_environment, launcher.num_processes, launcher.num_nodes):
        original(launcher)


def _set_up_environment(original: Callable[[Any], None], strategy: Any) -> None:
    arrangement = arrangement_of(strategy)
    is_parallel = hasattr(strategy, "cluster_environment")
    if arrangement is None or not is_parallel or arrangement.request.strategy is shape.Strategy.SINGLE:
        original(strategy)
    else:
        from lightning_envs.integration import joining

        with session().telling_the_others(arrangement.environment._task()):
            joining.correct_shape(strategy, arrangement)
            original(strategy)
            joining.agree_on_group(strategy, arrangement)
            if session().watched is not None:
                from lightning_envs.integration import watching

                watching.ranks_have_met(strategy, arrangement.environment._meet())
    _check_shards(strategy)


def _run_trainer(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    arrangement = arrangement_of(trainer.strategy)
    with contextlib.ExitStack() as stack:
        # A script that did not ask for several ranks expects all predictions back.
        if trainer.state.fn == "predict" and arrangement is not None and arrangement.plan.differs_from_stock:
            stack.enter_context(launching.on_one_device(trainer))
        stack.enter_context(membership.training_alone(not hasattr(trainer.strategy, "cluster_environment")))
        session().running.append(trainer)
        stack.callback(session().running.remove, trainer)
        if arrangement is not None:
            from lightning_envs.integration import watching

            stack.enter_context(watching.running(trainer, arrangement))
        return original(trainer, *args, **kwargs)


def _check_shards(strategy: Any) -> None:
    if not session().handed_out:
        return
    rank, world_size = getattr(strategy, "global_rank", 0), getattr(strategy, "world_size", 1)
    for old_rank, old_size in sorted(session().handed_out - {(rank, world_size)}):
        warnings.warn(
            f"lightning_envs told this process that it is rank {old_rank} of {old_size}, but the Trainer makes it "
            f"rank {rank} of {world_size}: data divided by the old size is skipped or repeated. Call shard() or "
            "rank_and_world_size() in the dataset's __iter__.",
            stacklevel=2,
        )
    session().handed_out.clear()


def _sampler_arguments(original: Callable[[Any], dict[str, Any]], strategy: Any) -> dict[str, Any]:
    """Lightning counts nodes times devices, which loses samples on uneven nodes."""
    if arrangement_of(strategy) is None:
        return original(strategy)
    return {**original(strategy), "num_replicas": strategy.world_size}


def _form_group(original: Callable[..., None], cluster_environment: Any, *args: Any, **kwargs: Any) -> None:
    from lightning_envs.integration import joining
    from lightning_envs.integration.base_environment import LaunchEnvironment
    from lightning_envs.rendezvous import group

    if not isinstance(cluster_environment, LaunchEnvironment):
        original(cluster_environment, *args, **kwargs)
        joining.remember_foreign_group(cluster_environment)
        return
    if not dist.is_initialized() and not {"store", "init_method"} & kwargs.keys():
        kwargs["store"] = group.fresh_store(cluster_environment._meet(), kwargs.get("timeout"))
    original(cluster_environment, *args, **kwargs)


def _guess_rank(original: Callable[[], int | None]) -> int | None:
    """`seed_everything` asks too, and would fail on a bad value before the Trainer can explain it."""
    try:
        return original()
    except ValueError:
        return None
