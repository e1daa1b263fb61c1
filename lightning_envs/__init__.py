"""Run an unedited PyTorch Lightning script as one job under Slurm, Open MPI, MPICH, torchrun or Bagua."""

# `import torch` imports this file in every program, so each name is loaded only when it is first used.
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_envs.detection import current as current
    from lightning_envs.environments import BaguaEnvironment as BaguaEnvironment
    from lightning_envs.environments import MPICHEnvironment as MPICHEnvironment
    from lightning_envs.environments import OpenMPIEnvironment as OpenMPIEnvironment
    from lightning_envs.environments import PresetEnvironment as PresetEnvironment
    from lightning_envs.environments import SlurmNodelistEnvironment as SlurmNodelistEnvironment
    from lightning_envs.environments import TorchElasticAnchorEnvironment as TorchElasticAnchorEnvironment
    from lightning_envs.errors import LaunchError as LaunchError
    from lightning_envs.errors import LaunchTimeout as LaunchTimeout
    from lightning_envs.integration.hook import install as install
    from lightning_envs.launchers.hostlist import expand_hostlist as expand_hostlist
    from lightning_envs.plain import init_process_group as init_process_group
    from lightning_envs.plain import use_spawn as use_spawn
    from lightning_envs.sharding import rank_and_world_size as rank_and_world_size
    from lightning_envs.sharding import shard as shard
    from lightning_envs.sharding import worker_id_and_count as worker_id_and_count
    from lightning_envs.sharing import run_dir as run_dir
    from lightning_envs.sharing import run_id as run_id
    from lightning_envs.sharing import share as share

__version__ = "0.1.0"

_MODULE_OF = {
    "BaguaEnvironment": "environments",
    "LaunchError": "errors",
    "LaunchTimeout": "errors",
    "MPICHEnvironment": "environments",
    "OpenMPIEnvironment": "environments",
    "PresetEnvironment": "environments",
    "SlurmNodelistEnvironment": "environments",
    "TorchElasticAnchorEnvironment": "environments",
    "current": "detection",
    "expand_hostlist": "launchers.hostlist",
    "init_process_group": "plain",
    "install": "integration.hook",
    "rank_and_world_size": "sharding",
    "run_dir": "sharing",
    "run_id": "sharing",
    "shard": "sharding",
    "share": "sharing",
    "use_spawn": "plain",
    "worker_id_and_count": "sharding",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
