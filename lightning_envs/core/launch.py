"""The record of what the launcher said."""

from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from lightning_envs.core.errors import LaunchError

T = TypeVar("T")


def _detail(default: T) -> T:
    return field(default=default, repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Launch:
    """One process's place in its job. `None` means that the launcher did not say; the rendezvous works it out.

    Attributes:
        launcher: The name under which the launcher is registered. It is filled in for you.
        local_world_size: The number of processes on this node.
        main_address: The host of rank 0.
        main_port: A port on which rank 0 may listen.
        identity: The same on all ranks, and different from any launch that may run beside this one.
    """

    launcher: str | None = None
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int | None = None
    node_rank: int | None = _detail(None)
    num_nodes: int | None = _detail(None)
    main_address: str | None = _detail(None)
    main_port: int | None = _detail(None)
    identity: str = _detail("")

    # The rest is internal.
    # The launcher that read this, where `launcher` has the name that an earlier release gave the same launch.
    reader: str | None = _detail(None)
    # A batch script or a terminal, in which any launcher may run.
    is_script: bool = _detail(False)
    # Whether all nodes run the same number of processes.
    even: bool | None = _detail(None)
    # The launch's nodes in Slurm's notation, and this node's name among them.
    hostlist: str | None = _detail(None)
    node_name: str | None = _detail(None)
    # The launcher's agent, not rank 0, listens on the main port.
    agent_store: bool = _detail(False)
    # The launcher may have started one task for a whole node, to be multiplied by Lightning.
    may_start_siblings: bool = _detail(False)
    # Lightning has started this job's processes, or some of them.
    has_siblings: bool = _detail(False)
    # The Trainer gets no environment and no shape rules from us.
    left_to_lightning: bool = _detail(False)
    # The rank is zero on the right process, but rank and size depend on a Trainer that is not built yet.
    provisional: bool = _detail(False)

    def __post_init__(self) -> None:
        if self.world_size in (1, self.local_world_size) and not self.left_to_lightning:
            implied = {"local_world_size": self.world_size, "node_rank": 0, "num_nodes": 1, "even": True}
            vars(self).update({name: value for name, value in implied.items() if getattr(self, name) is None})
        local_limit = self.world_size if self.local_world_size is None else self.local_world_size
        if not (
            0 <= self.rank < self.world_size
            and 0 <= self.local_rank < local_limit <= self.world_size
            and 0 <= (self.node_rank or 0) < (self.num_nodes or self.world_size) <= self.world_size
        ):
            raise LaunchError(
                f"The launcher's variables contradict each other: {self}, node {self.node_rank} of {self.num_nodes}.\n"
                "Do not override or unset them in the batch script."
            )

    @property
    def on_one_host(self) -> bool:
        return self.local_world_size == self.world_size

    def _replace(self, **changes: Any) -> "Launch":
        """As `dataclasses.replace`, in a third of the time: every detection calls this."""
        if type(self) is not Launch:
            return replace(self, **changes)
        copy = object.__new__(Launch)
        vars(copy).update(vars(self), **changes)
        copy.__post_init__()
        return copy

    def with_siblings(self, count: int) -> "Launch":
        """This task's place once Lightning has made `count` processes of each task."""
        return self._replace(
            rank=self.rank * count,
            world_size=self.world_size * count,
            local_world_size=count,
            node_rank=self.rank,
            num_nodes=self.world_size,
            even=True,
            identity=f"{self.identity}/siblings",
            may_start_siblings=False,
            has_siblings=True,
            left_to_lightning=False,
        )


def alone(**details: Any) -> Launch:
    return Launch(
        rank=0, world_size=1, local_rank=0, local_world_size=1, node_rank=0, num_nodes=1, even=True, **details
    )
