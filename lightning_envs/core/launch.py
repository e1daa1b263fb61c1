"""The record of what the launcher said."""

from dataclasses import dataclass, field, replace
from typing import TypeVar

from lightning_envs.core.errors import LaunchError

T = TypeVar("T")


def _internal(default: T) -> T:
    return field(default=default, repr=False, compare=False)


@dataclass(frozen=True)
class Launch:
    """One process's place in its job. The first five fields are public; `None` means that the launcher did not say."""

    launcher: str | None = None
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int | None = 1

    node_rank: int | None = _internal(0)
    num_nodes: int | None = _internal(1)
    # Whether all nodes run the same number of processes.
    even: bool | None = _internal(True)
    main_address: str | None = _internal(None)
    main_port: int | None = _internal(None)
    # The same on all ranks, and different from any launch that may run beside this one.
    identity: str = _internal("")
    # The launch's nodes in Slurm's notation, and this node's name among them.
    hostlist: str | None = _internal(None)
    node_name: str | None = _internal(None)
    # torchrun's agent, not rank 0, listens on the main port.
    agent_store: bool = _internal(False)
    # The launcher may have started one task for a whole node, to be multiplied by Lightning.
    may_start_siblings: bool = _internal(False)
    # Lightning has started this job's processes, or some of them.
    has_siblings: bool = _internal(False)
    # The Trainer gets no environment and no shape rules from us.
    left_to_lightning: bool = _internal(False)
    # The rank is zero on the right process, but rank and size depend on a Trainer that is not built yet.
    provisional: bool = _internal(False)

    def __post_init__(self) -> None:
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

    def with_siblings(self, count: int) -> "Launch":
        """This task's place once Lightning has made `count` processes of each task."""
        return replace(
            self,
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
