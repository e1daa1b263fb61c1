"""The one file that touches Lightning's private names. The rest of the package speaks to Lightning through it."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType
from typing import Any

import torch

from lightning_envs.integration import hook, shape

# Receives the original function, then the call's own arguments.
Around = Callable[..., Any]

_START_CHILDREN = "strategies.launchers.subprocess_script:_SubprocessScriptLauncher._call_children_scripts"
_CONNECTOR_STATE = (
    *("_accelerator_flag", "_strategy_flag", "_cluster_environment_flag"),
    *("_devices_flag", "_num_nodes_flag", "_parallel_devices"),
)
# By class name, which is the same in every namespace. The first that a strategy inherits from decides.
_KINDS = {
    "DeepSpeedStrategy": shape.Strategy.DEEPSPEED,
    "FSDPStrategy": shape.Strategy.FSDP,
    "ModelParallelStrategy": shape.Strategy.MODEL_PARALLEL,
    "DataParallelStrategy": shape.Strategy.SINGLE,
    "ParallelStrategy": shape.Strategy.DDP,
    "Strategy": shape.Strategy.SINGLE,
}


class UnknownLightning(Exception):
    """A name that we rely on is gone."""


def _lookup(package: str, path: str) -> tuple[Any, str]:
    """Resolve `module:Class.name` or `module:name` to the object that holds the name, and the name."""
    module, _, attributes = path.partition(":")
    *owners, name = attributes.split(".")
    owner: Any = sys.modules.get(f"{package}.{module}")
    for attribute in owners:
        owner = getattr(owner, attribute, None)
    if not hasattr(owner, name):
        raise UnknownLightning(f"{package}.{path} is gone")
    return owner, name


def _check_state(cls: type, names: tuple[str, ...]) -> None:
    """Instance attributes exist only on instances, so look for them in the class's code."""
    functions = [inspect.unwrap(f) for base in cls.__mro__ for f in vars(base).values() if inspect.isfunction(f)]
    if gone := set(names) - {name for function in functions for name in function.__code__.co_names}:
        raise UnknownLightning(f"{cls.__module__}.{cls.__name__} no longer has {', '.join(sorted(gone))}")


def _wrap_all(package: str, arounds: dict[str, Around]) -> None:
    """Wrap all of the functions, or none if one is missing."""
    for (owner, name), around in [(_lookup(package, path), around) for path, around in arounds.items()]:
        original = getattr(owner, name)
        if isinstance(original, property):
            setattr(owner, name, property(_wrapped(original.fget, around)))
            continue
        wrapped = _wrapped(original, around)
        setattr(owner, name, wrapped)
        if isinstance(owner, ModuleType):
            _replace_copies(name, original, wrapped)


def _wrapped(original: Any, around: Around) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if hook.is_off() else around(original, *args, **kwargs)

    return wrapper


def _replace_copies(name: str, original: object, wrapped: object) -> None:
    """Lightning's modules have already imported the function by name."""
    for module_name, module in list(sys.modules.items()):
        if (
            module_name.startswith(("lightning", "pytorch_lightning"))
            and getattr(module, "__dict__", {}).get(name) is original
        ):
            setattr(module, name, wrapped)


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
) -> None:
    is_fabric = package in hook.FABRIC_PACKAGES
    connector = (
        "connector:_Connector" if is_fabric else "trainer.connectors.accelerator_connector:_AcceleratorConnector"
    )
    _check_state(getattr(*_lookup(package, connector)), _CONNECTOR_STATE)
    _check_state(getattr(*_lookup(package, "strategies.ddp:DDPStrategy")), ("_start_method", "_timeout", "_num_nodes"))
    _lookup(package, "strategies.ddp:DDPStrategy._get_process_group_backend")
    arounds = {
        f"{connector}._set_parallel_devices_and_init_accelerator": choose_devices,
        f"{connector}._lazy_init_strategy": finish_strategy,
        _START_CHILDREN: start_children,
        "strategies.strategy:Strategy.setup_environment": set_up_environment,
        "strategies.ddp:DDPStrategy.distributed_sampler_kwargs": sampler_arguments,
    }
    if is_fabric:
        arounds["utilities.distributed:_init_dist_connection"] = form_group
        arounds["utilities.rank_zero:_get_rank"] = guess_rank
    _wrap_all(package, arounds)


def set_early_rank(package: str, rank: int) -> None:
    # Old releases of Lightning keep their own copy of the function.
    for name in (f"{package}.utilities.rank_zero", "lightning_utilities.core.rank_zero"):
        if name in sys.modules:
            sys.modules[name].rank_zero_only.rank = rank


def _inherits(cls: type, *names: str) -> bool:
    return any(base.__name__ in names for base in cls.__mro__)


class Connector:
    """A Trainer's or Fabric's connector, just before it settles the devices."""

    def __init__(self, connector: Any, settle_devices: Callable[[Any], None]) -> None:
        self._connector = connector
        self._settle_devices = settle_devices
        self._strategy = connector._strategy_flag

    @property
    def environment(self) -> Any:
        """The one that the script passed, if any."""
        return self._connector._cluster_environment_flag

    @environment.setter
    def environment(self, environment: Any) -> None:
        if environment is not None:
            # An outside class may come from Lightning's other namespace.
            base = vars(sys.modules[type(self._connector).__module__])["ClusterEnvironment"]
            if not isinstance(environment, base):
                base.register(type(environment))
        self._connector._cluster_environment_flag = environment
        if getattr(self._strategy, "cluster_environment", None) is not None:
            self._strategy.cluster_environment = environment

    def stock_local_environment(self) -> Any:
        return vars(sys.modules[type(self._connector).__module__])["LightningEnvironment"]()

    @property
    def uses_xla(self) -> bool:
        accelerator = self._connector._accelerator_flag
        return accelerator in ("tpu", "xla") or _inherits(type(accelerator), "XLAAccelerator")

    @property
    def num_nodes(self) -> int | None:
        return int(self._connector._num_nodes_flag) if self._connector._num_nodes_flag > 1 else None

    @property
    def strategy(self) -> shape.Strategy | None:
        if self._strategy == "auto":
            return None
        cls, start_method = type(self._strategy), getattr(self._strategy, "_start_method", "popen")
        if isinstance(self._strategy, str):
            names = vars(sys.modules[type(self._connector).__module__])
            entry = (names.get("StrategyRegistry") or names["STRATEGY_REGISTRY"])[self._strategy]
            cls, start_method = entry["strategy"], entry["init_params"].get("start_method", "popen")
        if start_method != "popen":
            return shape.Strategy.SPAWN
        # A registry entry may be a function that builds the strategy.
        kinds = (kind for name, kind in _KINDS.items() if isinstance(cls, type) and _inherits(cls, name))
        return next(kinds, shape.Strategy.DDP)

    @property
    def backend(self) -> str | None:
        return getattr(self._strategy, "_process_group_backend", None)

    @property
    def timeout(self) -> timedelta | None:
        return strategy_timeout(self._strategy)

    @functools.cached_property
    def accelerator(self) -> Any:
        """Let Lightning build it for one device: it would refuse a count above the visible GPUs."""
        connector = self._connector
        said = connector._devices_flag, connector._parallel_devices
        connector._devices_flag = 1
        self._settle_devices(connector)
        connector._devices_flag, connector._parallel_devices = said
        return connector.accelerator

    @property
    def uses_gpus(self) -> bool:
        return _inherits(type(self.accelerator), "CUDAAccelerator")

    @property
    def devices(self) -> int | None:
        """The parsed count, or None if the script left the default."""
        said = self._connector._devices_flag
        if self._connector._parallel_devices:
            return len(self._connector._parallel_devices)
        if said == "auto":
            return None
        return self._count or len(self.accelerator.get_parallel_devices(self.accelerator.parse_devices(said)))

    @property
    def names_its_devices(self) -> bool:
        """The script chose devices by index, so we do not."""
        connector = self._connector
        return bool(connector._parallel_devices) or not (self._count or connector._devices_flag == "auto")

    @property
    def _count(self) -> int | None:
        said = self._connector._devices_flag
        return int(said) if isinstance(said, int | str) and str(said).strip().isdecimal() else None

    def set_shape(self, devices: int, num_nodes: int, *, distributed: bool) -> None:
        if not self.names_its_devices:
            self._connector._devices_flag = devices
        self._connector._num_nodes_flag = num_nodes
        if distributed and self._strategy == "auto":
            self._connector._strategy_flag = "ddp"

    def use_one_gpu_for_all(self, index: int, local_size: int) -> None:
        """Lightning indexes this list by the local rank, and takes its length for the number of processes."""
        self._connector._devices_flag = 1
        self._connector._parallel_devices = [torch.device("cuda", index)] * local_size


def strategy_timeout(strategy: Any) -> timedelta | None:
    timeout = getattr(strategy, "_timeout", None)
    return timeout if isinstance(timeout, timedelta) else None


def uses_nccl(strategy: Any) -> bool:
    choose = getattr(strategy, "_get_process_group_backend", None)
    return strategy.root_device.type == "cuda" and (choose is None or "nccl" in choose())


def correct_num_nodes(strategy: Any, num_nodes: int) -> None:
    if hasattr(strategy, "_num_nodes"):
        strategy._num_nodes = num_nodes
    if hasattr(strategy.launcher, "num_nodes"):
        strategy.launcher.num_nodes = num_nodes


def wrap_training(
    package: str,
    *,
    start_children: Around,
    restore: Around,
    register_handlers: Around,
    select_fetcher: Around,
    run_batch: Around,
) -> None:
    epoch_loop = "loops.training_epoch_loop:_TrainingEpochLoop"
    checkpoints = "trainer.connectors.checkpoint_connector:_CheckpointConnector"
    for path in (
        f"{epoch_loop}._should_accumulate",
        f"{checkpoints}._hpc_resume_path",
        "loops.fit_loop:_set_sampler_epoch",
        "utilities.combined_loader:CombinedLoader._state_dicts",
        "utilities.combined_loader:CombinedLoader._load_state_dicts",
    ):
        _lookup(package, path)
    for path, names in {
        epoch_loop: ("_batches_that_stepped", "_restarting", "max_steps", "val_loop"),
        "trainer.trainer:Trainer": ("_signal_connector",),
        "loops.fit_loop:_FitLoop": ("_combined_loader", "_data_fetcher"),
        "loops.fetchers:_PrefetchDataFetcher": ("batches", "prefetch_batches"),
    }.items():
        _check_state(getattr(*_lookup(package, path)), names)
    _wrap_all(
        package,
        {
            _START_CHILDREN: start_children,
            f"{checkpoints}._restore_modules_and_callbacks": restore,
            "trainer.connectors.signal_connector:_SignalConnector.register_signal_handlers": register_handlers,
            "loops.fit_loop:_select_data_fetcher": select_fetcher,
            f"{epoch_loop}.advance": run_batch,
        },
    )


def is_accumulating(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop._should_accumulate())


def logged_steps(trainer: Any) -> int:
    """The step that loggers are given."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def sigterm_exit(trainer: Any, status: int) -> BaseException:
    """Scripts look for Lightning's own flag and exception, which by itself has the exit status 0."""
    connector = trainer._signal_connector
    connector.received_sigterm = True
    package = type(connector).__module__.removesuffix(".trainer.connectors.signal_connector")
    exception: BaseException = sys.modules[f"{package}.utilities.exceptions"].SIGTERMException(status)
    return exception


def is_hpc_checkpoint(connector: Any, path: Any) -> bool:
    return path is not None and path == connector._hpc_resume_path


def global_step_of(trainer: Any, path: Any) -> int:
    """Return -1 for a checkpoint that does not tell without being loaded into the model."""
    if os.path.isdir(path):
        path = os.path.join(path, "meta.pt")
    try:
        return int(_trusting(trainer.strategy.checkpoint_io.load_checkpoint, path)["global_step"])
    except (FileNotFoundError, KeyError):
        return -1


def restore_own_checkpoint(restore: Callable[..., None], connector: Any, path: str) -> None:
    _trusting(restore, connector, path)


def _trusting(load: Callable[..., Any], *args: Any) -> Any:
    """torch would refuse the hyperparameter objects in a checkpoint that this run wrote or was told to load."""
    takes_option = "weights_only" in inspect.signature(load).parameters
    return load(*args, weights_only=False) if takes_option else load(*args)


def wait_for_checkpoint(trainer: Any) -> None:
    """An asynchronous plugin returns before it has written."""
    plugin = trainer.strategy.checkpoint_io
    if _inherits(type(plugin), "AsyncCheckpointIO"):
        plugin.teardown()


def data_state(trainer: Any) -> dict[str, Any] | None:
    """This rank's position in its stateful loaders, with the batches that Lightning has fetched ahead."""
    loader = trainer.fit_loop._combined_loader
    if not (states := loader._state_dicts()):
        return None
    ahead = getattr(trainer.fit_loop._data_fetcher, "batches", []) if len(states) == len(loader.flattened) else []
    orders = [
        (order._sampler_list, generator.get_state() if generator else None)
        for order, generator in _drawn_orders(loader)
    ]
    return {"loaders": states, "fetched_ahead": list(ahead), "orders": orders, "random": torch.get_rng_state()}


def _drawn_orders(loader: Any) -> list[tuple[Any, Any]]:
    """Under DDP, Lightning wraps a sampler that it does not know, which hides that sampler's state from the loader."""
    samplers = (getattr(getattr(each, "batch_sampler", None), "sampler", None) for each in loader.flattened)
    orders: list[Any] = [getattr(sampler, "dataset", None) for sampler in samplers]
    return [(order, getattr(order._sampler, "generator", None)) for order in orders if hasattr(order, "_sampler_list")]


def _keep_order() -> None:
    """A function of the module, since spawned workers may be sent the sampler."""


def resume_mid_epoch(
    trainer: Any, fetcher: Any, state: dict[str, Any] | None, saved: dict[str, Any], *, in_validation: bool
) -> Callable[[], bool]:
    """Call this before the fetcher starts, and the result before the first batch, to learn whether to run it.

    Lightning guesses where a checkpoint was taken, and then skips or repeats parts of a step. We know where.
    """
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    # Lightning sets the epoch only after the workers have begun on the order of epoch 0.
    for loader in fit_loop._combined_loader.flattened:
        vars(sys.modules[type(fit_loop).__module__])["_set_sampler_epoch"](loader, trainer.current_epoch)
    pinned = _drawn_orders(fit_loop._combined_loader) if state is not None else []
    if state is not None:
        fit_loop._combined_loader._load_state_dicts(state["loaders"])
        for (order, generator), (indices, generator_state) in zip(pinned, state["orders"], strict=False):
            # Each new iterator would draw a new order.
            order._sampler_list, order.reset = indices, _keep_order
            if generator is not None and generator_state is not None:
                generator.set_state(generator_state)
    ahead = state["fetched_ahead"] if state is not None else []
    depth = getattr(fetcher, "prefetch_batches", 0)
    if ahead:
        fetcher.prefetch_batches = 0
    max_steps = epoch_loop.max_steps
    if in_validation and max_steps == trainer.global_step:
        # Or Lightning would return at once, without the last validation.
        epoch_loop.max_steps += 1

    def finish() -> bool:
        for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
            loop._restarting = False
        epoch_loop.max_steps, epoch_loop._batches_that_stepped = max_steps, saved["logged_steps"]
        trainer.accumulate_grad_batches = saved["accumulate_grad_batches"]
        if ahead:
            fetcher.batches, fetcher.prefetch_batches = list(ahead), depth
        for order, _ in pinned:
            vars(order).pop("reset", None)
        if state is not None:
            # The seeds of later epochs' samplers and workers come from it.
            torch.set_rng_state(state["random"])
        return not in_validation

    return finish
