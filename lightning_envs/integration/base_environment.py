"""The logic of every environment. Each follows the innermost launcher, whichever class was asked for."""

import importlib.util
import sys
from typing import TYPE_CHECKING, ClassVar

from lightning_envs.core.deadline import DEFAULT_SECONDS, Deadline
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.integration import shape
from lightning_envs.rendezvous.rendezvous import Rendezvous
from lightning_envs.runs import membership
from lightning_envs.session import session

if TYPE_CHECKING:
    from lightning_fabric.plugins.environments import ClusterEnvironment
else:
    # Lightning's two namespaces define unrelated classes. Inherit from the one in use; the other learns of us by
    # registration.
    _unified = "lightning.fabric" in sys.modules and "lightning_fabric" not in sys.modules
    _unified = _unified or importlib.util.find_spec("lightning_fabric") is None
    _fabric = "lightning.fabric" if _unified else "lightning_fabric"
    ClusterEnvironment = importlib.import_module(f"{_fabric}.plugins.environments").ClusterEnvironment


class LaunchEnvironment(ClusterEnvironment):
    """Its state is plain data, and the variables are read when asked for, so it can be pickled to another rank."""

    _launcher: ClassVar[str | None] = None
    # Processes that each task becomes.
    _siblings = 1
    _default_timeout = DEFAULT_SECONDS

    def __init__(self) -> None:
        super().__init__()

    @classmethod
    def detect(cls) -> bool:
        """Tell whether this class's launcher is the innermost one."""
        return session().launch().launcher == cls._launcher

    @property
    def creates_processes_externally(self) -> bool:
        task = self._task()
        return task.has_siblings or (task.world_size > 1 and self._siblings == 1)

    @property
    def main_address(self) -> str:
        return self._task().main_address or str(self._meet().launch.main_address)

    @property
    def main_port(self) -> int:
        return self._task().main_port or self._meet().client.place.port

    def world_size(self) -> int:
        return self._place().world_size

    def set_world_size(self, size: int) -> None:
        if self._task().world_size == 1:
            self._siblings = size

    def global_rank(self) -> int:
        return self._place().rank

    def set_global_rank(self, rank: int) -> None:
        """Ignored: Lightning's figure assumes that each node's ranks are consecutive."""

    def local_rank(self) -> int:
        return self._place().local_rank

    def node_rank(self) -> int:
        place = self._place()
        if place.node_rank is not None:
            return place.node_rank
        # Ranks set by hand nearly always come in blocks. The rendezvous corrects this before it matters.
        size = place.local_world_size
        if session().launchers.of(place)._ranks_by_hand and size is not None and place.rank % size == place.local_rank:
            return place.rank // size
        return self._meet().launch.node_rank or 0

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        task = self._task()
        request = shape.Request(num_devices, num_nodes if num_nodes > 1 else None, shape.Strategy.DDP)
        plan = shape.decide(task, session().launchers.of(task), request)
        unplanned = plan.siblings != self._siblings and plan.siblings > 1
        if task.world_size > 1 and (plan.num_nodes != num_nodes or unplanned):
            nodes = f"{plan.num_nodes} node{'s' * (plan.num_nodes != 1)}"
            raise LaunchError(
                f"The launcher started {task.world_size} processes on {nodes}, but the strategy has "
                f"devices={num_devices} and num_nodes={num_nodes}.\n"
                f"Pass devices={task.local_world_size} and num_nodes={plan.num_nodes}, or unset LIGHTNING_ENVS=off."
            )

    def teardown(self) -> None:
        """Nothing to undo: the process group outlives a Trainer, and the next one uses it."""

    def _task(self) -> Launch:
        """The launcher's record, with what the rendezvous has added."""
        # Lightning asks several times a step.
        if (joined := membership.recall()) is not None and joined.has_met:
            return joined.launch
        launch = session().requested_launch()
        rendezvous = session().held(launch)
        return launch if rendezvous is None else rendezvous.launch

    def _place(self) -> Launch:
        task = self._task()
        return task if self._siblings == 1 or task.has_siblings else task.with_siblings(self._siblings)

    def _deadline(self) -> Deadline:
        return Deadline.start(default=self._default_timeout)

    def _meet(self) -> Rendezvous:
        return session().meet(self._task(), self._deadline())
