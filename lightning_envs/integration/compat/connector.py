"""What a script told its Trainer or Fabric, and the means to fill in the rest."""

import functools
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from lightning_envs.integration import shape
from lightning_envs.integration.compat.patching import inherits

# By class name, which is the same in every namespace. The first that a strategy inherits from decides.
_KINDS = {
    "DeepSpeedStrategy": shape.Strategy.DEEPSPEED,
    "FSDPStrategy": shape.Strategy.FSDP,
    "ModelParallelStrategy": shape.Strategy.MODEL_PARALLEL,
    "DataParallelStrategy": shape.Strategy.SINGLE,
    "ParallelStrategy": shape.Strategy.DDP,
    "Strategy": shape.Strategy.SINGLE,
}
# In the order in which Lightning tries them, before mpi4py.
_STOCK_ENVIRONMENTS = ("TorchElasticEnvironment", "SLURMEnvironment", "LSFEnvironment")


class Connector:
    """A Trainer's or Fabric's connector, just before it settles the devices."""

    def __init__(self, connector: Any, settle_devices: Callable[[Any], None]) -> None:
        self._connector = connector
        self._settle_devices = settle_devices
        self._strategy = connector._strategy_flag
        # Lightning's classes, from the connector's own namespace.
        self._names = vars(sys.modules[type(connector).__module__])

    @property
    def environment(self) -> Any:
        """The one that the script passed, if any."""
        return self._connector._cluster_environment_flag

    @environment.setter
    def environment(self, environment: Any) -> None:
        if environment is not None:
            # An outside class may come from Lightning's other namespace.
            base = self._names["ClusterEnvironment"]
            if not isinstance(environment, base):
                base.register(type(environment))
        self._connector._cluster_environment_flag = environment
        if getattr(self._strategy, "cluster_environment", None) is not None:
            self._strategy.cluster_environment = environment

    def stock_local_environment(self) -> Any:
        return self._names["LightningEnvironment"]()

    def stock_finds_mpi(self) -> bool:
        return bool(self._names["MPIEnvironment"].detect())

    def stock_would_follow(self, ours: type) -> bool:
        """Tell whether stock Lightning would take its ranks from the launcher that this class of ours stands for."""
        found = next((self._names[name] for name in _STOCK_ENVIRONMENTS if self._names[name].detect()), None)
        return self.stock_finds_mpi() if found is None else issubclass(ours, found)

    @property
    def uses_xla(self) -> bool:
        accelerator = self._connector._accelerator_flag
        return accelerator in ("tpu", "xla") or inherits(type(accelerator), "XLAAccelerator")

    @property
    def num_nodes(self) -> int | None:
        return int(self._connector._num_nodes_flag) if self._connector._num_nodes_flag > 1 else None

    @property
    def strategy(self) -> shape.Strategy | None:
        if self._strategy == "auto":
            return None
        cls, start_method = type(self._strategy), getattr(self._strategy, "_start_method", "popen")
        if isinstance(self._strategy, str):
            entry = (self._names.get("StrategyRegistry") or self._names["STRATEGY_REGISTRY"])[self._strategy]
            cls, start_method = entry["strategy"], entry["init_params"].get("start_method", "popen")
        if start_method != "popen":
            return shape.Strategy.SPAWN
        # A registry entry may be a function that builds the strategy.
        kinds = (kind for name, kind in _KINDS.items() if isinstance(cls, type) and inherits(cls, name))
        return next(kinds, shape.Strategy.DDP)

    @property
    def backend(self) -> str | None:
        return getattr(self._strategy, "process_group_backend", None)

    @property
    def timeout(self) -> timedelta | None:
        timeout = getattr(self._strategy, "_timeout", None)
        return timeout if isinstance(timeout, timedelta) else None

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
        return inherits(type(self.accelerator), "CUDAAccelerator")

    @property
    def uses_mps(self) -> bool:
        return inherits(type(self.accelerator), "MPSAccelerator")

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

    def set_shape(self, devices: int, num_nodes: int) -> None:
        if not self.names_its_devices:
            self._connector._devices_flag = devices
        self._connector._num_nodes_flag = num_nodes
        if self._strategy == "auto":
            self._connector._strategy_flag = "ddp"

    def use_one_gpu_for_all(self, index: int, local_size: int) -> None:
        """Lightning indexes this list by the local rank, and takes its length for the number of processes."""
        self._connector._devices_flag = 1
        self._connector._parallel_devices = [torch.device("cuda", index)] * local_size
