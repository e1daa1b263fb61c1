"""The places where Lightning settles its processes, and what a strategy knows of them."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

from lightning_envs.integration.compat.patching import START_CHILDREN, Around, Replacement, check_state, wrap_all

_CONNECTOR_STATE = (
    *("_accelerator_flag", "_strategy_flag", "_cluster_environment_flag"),
    *("_devices_flag", "_num_nodes_flag", "_parallel_devices"),
)


def wrap_launching(
    package: str,
    *,
    choose_devices: Around,
    finish_strategy: Around,
    start_children: Around,
    set_up_environment: Around,
    sampler_arguments: Around,
    form_group: Around,
    guess_rank: Around,
    run_trainer: Around,
) -> None:
    is_fabric = package.endswith("fabric")
    connector = (
        "connector:_Connector" if is_fabric else "trainer.connectors.accelerator_connector:_AcceleratorConnector"
    )
    check_state(package, connector, _CONNECTOR_STATE)
    check_state(package, "strategies.ddp:DDPStrategy", ("_start_method", "_timeout"))
    arounds = {
        f"{connector}._set_parallel_devices_and_init_accelerator": choose_devices,
        f"{connector}._lazy_init_strategy": finish_strategy,
        START_CHILDREN: start_children,
        "strategies.strategy:Strategy.setup_environment": set_up_environment,
        "strategies.ddp:DDPStrategy.distributed_sampler_kwargs": sampler_arguments,
    }
    if is_fabric:
        arounds["utilities.distributed:_init_dist_connection"] = form_group
        arounds["utilities.rank_zero:_get_rank"] = guess_rank
    else:
        arounds["trainer.call:_call_and_handle_interrupt"] = run_trainer
    wrap_all(package, "launching", arounds)


def wrap_progress(package: str, *, call_hook: Replacement, save: Around) -> None:
    hook, saving = "trainer.call:_call_lightning_module_hook", "trainer.trainer:Trainer.save_checkpoint"
    wrap_all(package, "watching", {hook: call_hook, saving: save})


@contextlib.contextmanager
def on_one_device(trainer: Any) -> Iterator[None]:
    """Give the Trainer for a while the strategy that it would have had without us, on this rank's device."""
    connector, parallel = trainer._accelerator_connector, trainer.strategy
    package = type(connector).__module__.partition(".trainer.")[0]
    connector.strategy = sys.modules[f"{package}.strategies"].SingleDeviceStrategy(
        parallel.root_device, parallel.accelerator, parallel.checkpoint_io, parallel.precision_plugin
    )
    if parallel.lightning_module is not None:
        connector.strategy.connect(parallel.lightning_module)
    try:
        yield
    finally:
        if (module := connector.strategy.lightning_module) is not None:
            parallel.connect(module)
        connector.strategy = parallel


def fill_in_mesh(strategy: Any, num_nodes: int, devices: int) -> None:
    """Without one, FSDP's hybrid sharding takes the number of visible GPUs for the node's number of ranks."""
    is_hybrid = "HYBRID" in getattr(getattr(strategy, "sharding_strategy", None), "name", "")
    if is_hybrid and "device_mesh" in inspect.signature(type(strategy)).parameters:
        options = strategy._fsdp_kwargs if hasattr(strategy, "_fsdp_kwargs") else strategy.kwargs
        if options.get("process_group") is None:
            options.setdefault("device_mesh", (num_nodes, devices))


def set_early_rank(package: str, rank: object) -> None:
    # Old releases of Lightning keep their own copy of the function.
    for name in (f"{package}.utilities.rank_zero", "lightning_utilities.core.rank_zero"):
        if name in sys.modules:
            sys.modules[name].rank_zero_only.rank = rank


def defer_early_rank(package: str, settle: Callable[[], None]) -> None:
    """Have `settle` called when the rank is first looked at."""
    rank_zero_only = sys.modules[f"{package}.utilities.rank_zero"].rank_zero_only
    guess = rank_zero_only.rank

    def rank() -> int:
        if isinstance(rank_zero_only.rank, _LateRank):
            set_early_rank(package, guess)
            settle()
        return int(rank_zero_only.rank)

    if not isinstance(guess, _LateRank):
        set_early_rank(package, _LateRank(rank))


class _LateRank:
    """Acts as the number. Needed only while a plugin and Lightning are importing each other."""

    def __init__(self, rank: Callable[[], int]) -> None:
        self.rank = rank


def _forward(name: str) -> None:
    setattr(_LateRank, name, lambda self, *args: getattr(self.rank(), name)(*args))


for _name in ("index", "int", "bool", "hash", "repr", "format", "eq", "ne", "lt", "le", "gt", "ge"):
    _forward(f"__{_name}__")
for _name in ("add", "sub", "mul", "mod", "floordiv", "truediv"):
    _forward(f"__{_name}__")
    _forward(f"__r{_name}__")
