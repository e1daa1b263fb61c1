"""Divide an IterableDataset among ranks and DataLoader workers."""

import os
import sys
import warnings

from lightning_envs.core import variables
from lightning_envs.core.errors import LaunchError
from lightning_envs.launchers import detection, preset

_handed_out: set[tuple[int, int]] = set()


def rank_and_world_size() -> tuple[int, int]:
    """Return the global rank and the number of ranks, also inside a DataLoader worker."""
    pair = _from_process_group() or _from_launcher()
    _handed_out.add(pair)
    return pair


def worker_id_and_count() -> tuple[int, int]:
    """Return the DataLoader worker's id and the number of workers, else WORKER and NUM_WORKERS, else (0, 1)."""
    data = sys.modules.get("torch.utils.data")
    if data is not None and (worker := data.get_worker_info()) is not None:
        return worker.id, worker.num_workers
    # NUM_WORKERS alone is a common way to configure a DataLoader.
    if variables.text(os.environ, "WORKER") is None:
        return 0, 1
    variables.require(os.environ, ("NUM_WORKERS",), "WORKER is set", "Set both, or neither.")
    return variables.index_and_count(os.environ, "WORKER", "NUM_WORKERS")


def shard() -> tuple[int, int]:
    """Return `(index, count)` over ranks and workers together. Every rank must have the same number of workers."""
    rank, world_size = rank_and_world_size()
    worker, workers = worker_id_and_count()
    return worker * world_size + rank, workers * world_size


def warn_if_outdated(rank: int, world_size: int) -> None:
    """Called when a Trainer has settled this process's place."""
    for old_rank, old_size in sorted(_handed_out - {(rank, world_size)}):
        warnings.warn(
            f"lightning_envs told this process that it is rank {old_rank} of {old_size}, but the Trainer makes it "
            f"rank {rank} of {world_size}: data divided by the old size is skipped or repeated. Call shard() or "
            "rank_and_world_size() in the dataset's __iter__.",
            stacklevel=2,
        )
    _handed_out.clear()


def _from_process_group() -> tuple[int, int] | None:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    return dist.get_rank(), dist.get_world_size()


def _from_launcher() -> tuple[int, int]:
    try:
        launch = detection.current()
    except LaunchError:
        if not all(variables.text(os.environ, name) for name in preset.COMPLETE_SET[:2]):
            raise
        # No address is needed to count, so any will do for completing the set.
        launch = detection.detect({**os.environ, "MASTER_ADDR": "localhost", "MASTER_PORT": "1"})
    return launch.rank, launch.world_size
