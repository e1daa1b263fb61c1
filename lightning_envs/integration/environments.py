"""One class for each launcher."""

import contextlib
import json
import os
import signal
import sys
from typing import Any

from lightning_envs.core import values
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.errors import LaunchError, LaunchTimeout
from lightning_envs.integration.base_environment import LaunchEnvironment
from lightning_envs.launchers import bagua, torchelastic
from lightning_envs.rendezvous import anchor
from lightning_envs.schedulers import slurm
from lightning_envs.session import session

__all__ = [
    "BaguaEnvironment",
    "MPICHEnvironment",
    "OpenMPIEnvironment",
    "PresetEnvironment",
    "SlurmNodelistEnvironment",
    "TorchElasticAnchorEnvironment",
]


class SlurmNodelistEnvironment(LaunchEnvironment):
    """The tasks of an `srun` step. Lightning takes it for a `SLURMEnvironment`.

    Args:
        auto_requeue: Save and requeue the job on `requeue_signal`, and resume when it starts again.
        requeue_signal: The signal that warns of the job's end. The default is SIGUSR1.
    """

    _launcher = "slurm"

    def __init__(self, auto_requeue: bool = True, requeue_signal: signal.Signals | None = None) -> None:
        super().__init__()
        self.auto_requeue = auto_requeue
        self.requeue_signal = _requeue_signal(requeue_signal)

    @staticmethod
    def job_name() -> str | None:
        return os.environ.get("SLURM_JOB_NAME")

    @staticmethod
    def job_id() -> int | None:
        return slurm.job_id(os.environ)


class OpenMPIEnvironment(LaunchEnvironment):
    """The ranks of Open MPI's `mpirun`, without mpi4py."""

    _launcher = "openmpi"


class MPICHEnvironment(LaunchEnvironment):
    """The ranks of Hydra, the `mpiexec` of MPICH and Intel MPI, without mpi4py."""

    _launcher = "mpich"


class TorchElasticAnchorEnvironment(LaunchEnvironment):
    """The workers of `torchrun`, with a file anchor for a value that one node's workers share."""

    _launcher = "torchelastic"

    def create_anchor(self, value: object, name: str = "run") -> None:
        """Leave `value`, which must be JSON, for this node's workers. Does nothing except on local rank 0."""
        if self.local_rank() != 0:
            return
        if self._has_agent():
            anchor.write(name, value)
        else:
            session().anchors[values.check_name(name)] = values.encode(name, value)

    def read_anchor(self, name: str = "run", timeout: float | None = None) -> Any:
        """Wait for the value that local rank 0 left in this attempt.

        Raises:
            LaunchTimeout: If there is none after `timeout` seconds, by default LIGHTNING_ENVS_TIMEOUT.
        """
        deadline = Deadline.start(timeout)
        if self._has_agent():
            return anchor.read(name, deadline)
        if values.check_name(name) not in session().anchors:
            raise LaunchTimeout(f"There is no anchor {name!r}, and no other worker to create it.\nCreate it first.")
        return json.loads(session().anchors[name])

    def _has_agent(self) -> bool:
        launch = session().launch()
        if launch.launcher is not None and torchelastic.is_worker(os.environ):
            return True
        if launch.world_size > 1:
            raise LaunchError(
                f"The file anchor needs torchrun, but the launcher is {launch.launcher}.\n"
                "Use lightning_envs.share, which works under every launcher."
            )
        return False


class BaguaEnvironment(LaunchEnvironment):
    """The workers of Bagua's launchers. Training uses Lightning's strategies, not Bagua's algorithms."""

    _launcher = "bagua"

    @property
    def service_port(self) -> int:
        """The port of Bagua's autotune service."""
        return bagua.service_port(os.environ)


class PresetEnvironment(LaunchEnvironment):
    """Processes given RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT by hand, by Kubeflow or by DeepSpeed."""

    _launcher = "preset"


class _JsrunEnvironment(LaunchEnvironment):
    """Lightning, which would have chosen an `LSFEnvironment`, takes it for one."""

    _launcher = "lsf"


def of_launcher(name: str | None) -> type[LaunchEnvironment]:
    own = (cls for cls in LaunchEnvironment.__subclasses__() if cls.__module__ in ("lightning_envs", __name__))
    return next((cls for cls in own if cls._launcher == name), LaunchEnvironment)


def _requeue_signal(given: object) -> signal.Signals | None:
    if given is None:
        return getattr(signal, "SIGUSR1", None)
    chosen = None
    with contextlib.suppress(KeyError, ValueError):
        if isinstance(given, str):
            chosen = signal.Signals[f"SIG{given.strip().upper().removeprefix('SIG')}"]
        elif isinstance(given, int):
            chosen = signal.Signals(given)
    if chosen is None or chosen.name in ("SIGKILL", "SIGSTOP", "SIGTERM"):
        raise LaunchError(
            f"requeue_signal={given!r} is not valid. It must be a signal that can be caught, such as signal.SIGUSR1, "
            "and not SIGTERM, which `scancel` sends too."
        )
    return chosen


def register() -> None:
    """Make the classes known to those of Lightning's namespaces that are loaded."""
    for package in ("lightning_fabric", "lightning.fabric"):
        if (stock := sys.modules.get(f"{package}.plugins.environments")) is not None:
            stock.ClusterEnvironment.register(LaunchEnvironment)
            # Registered, not inherited: the stock constructor refuses launches that we accept.
            stock.SLURMEnvironment.register(SlurmNodelistEnvironment)
            stock.LSFEnvironment.register(_JsrunEnvironment)
            stock.TorchElasticEnvironment.register(TorchElasticAnchorEnvironment)


# Pickles then name the public path, which cannot move.
for _name in __all__:
    globals()[_name].__module__ = "lightning_envs"
