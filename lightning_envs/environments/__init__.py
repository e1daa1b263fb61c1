"""The `ClusterEnvironment` classes."""

from lightning_envs.environments.classes import (
    BaguaEnvironment,
    MPICHEnvironment,
    OpenMPIEnvironment,
    PresetEnvironment,
    SlurmNodelistEnvironment,
    TorchElasticAnchorEnvironment,
)

__all__ = [
    "BaguaEnvironment",
    "MPICHEnvironment",
    "OpenMPIEnvironment",
    "PresetEnvironment",
    "SlurmNodelistEnvironment",
    "TorchElasticAnchorEnvironment",
]
