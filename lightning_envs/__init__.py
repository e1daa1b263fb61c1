"""Run an unedited PyTorch Lightning script as one job on any scheduler or cloud, and resume it exactly."""

# `import torch` imports this file in every program, so each name is loaded only when it is first used.
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lightning_envs.api.place import current as current
    from lightning_envs.api.process_group import init_process_group as init_process_group
    from lightning_envs.api.process_group import use_spawn as use_spawn
    from lightning_envs.api.sharding import rank_and_world_size as rank_and_world_size
    from lightning_envs.api.sharding import shard as shard
    from lightning_envs.api.sharding import worker_id_and_count as worker_id_and_count
    from lightning_envs.api.sharing import run_dir as run_dir
    from lightning_envs.api.sharing import run_id as run_id
    from lightning_envs.api.sharing import share as share
    from lightning_envs.api.stopping import requeue as requeue
    from lightning_envs.api.stopping import should_stop as should_stop
    from lightning_envs.core.errors import LaunchError as LaunchError
    from lightning_envs.core.errors import LaunchTimeout as LaunchTimeout
    from lightning_envs.core.job import Job as Job
    from lightning_envs.core.launch import Launch as Launch
    from lightning_envs.integration.environments import BaguaEnvironment as BaguaEnvironment
    from lightning_envs.integration.environments import MPICHEnvironment as MPICHEnvironment
    from lightning_envs.integration.environments import OpenMPIEnvironment as OpenMPIEnvironment
    from lightning_envs.integration.environments import PresetEnvironment as PresetEnvironment
    from lightning_envs.integration.environments import SlurmNodelistEnvironment as SlurmNodelistEnvironment
    from lightning_envs.integration.environments import TorchElasticAnchorEnvironment as TorchElasticAnchorEnvironment
    from lightning_envs.integration.hook import install as install
    from lightning_envs.launchers.base import Launcher as Launcher
    from lightning_envs.launchers.hostlist import expand_hostlist as expand_hostlist
    from lightning_envs.schedulers.base import Scheduler as Scheduler

__version__ = "0.2.0"

_MODULE_OF = {
    "BaguaEnvironment": "integration.environments",
    "Job": "core.job",
    "Launch": "core.launch",
    "LaunchError": "core.errors",
    "LaunchTimeout": "core.errors",
    "Launcher": "launchers.base",
    "MPICHEnvironment": "integration.environments",
    "OpenMPIEnvironment": "integration.environments",
    "PresetEnvironment": "integration.environments",
    "Scheduler": "schedulers.base",
    "SlurmNodelistEnvironment": "integration.environments",
    "TorchElasticAnchorEnvironment": "integration.environments",
    "current": "api.place",
    "expand_hostlist": "launchers.hostlist",
    "init_process_group": "api.process_group",
    "install": "integration.hook",
    "rank_and_world_size": "api.sharding",
    "requeue": "api.stopping",
    "run_dir": "api.sharing",
    "run_id": "api.sharing",
    "shard": "api.sharding",
    "share": "api.sharing",
    "should_stop": "api.stopping",
    "use_spawn": "api.process_group",
    "worker_id_and_count": "api.sharding",
}
__all__ = list(_MODULE_OF)


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    if _MODULE_OF[name] == "integration.environments":
        from lightning_envs.integration import hook

        hook.install_with_environments()
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
