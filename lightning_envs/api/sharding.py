"""Divide an IterableDataset among ranks and DataLoader workers."""

import os
import sys

from lightning_envs.api import guarding, place
from lightning_envs.core import roles, variables
from lightning_envs.runs import membership
from lightning_envs.session import session


def rank_and_world_size() -> tuple[int, int]:
    """Return the global rank and the number of ranks, also inside a DataLoader worker.

    While a Trainer runs on one device, they are its own: (0, 1).
    """
    guarding.expect_a_warning()
    pair = (0, 1) if membership.is_training_alone() else _from_process_group() or _from_launcher()
    session().handed_out.add(pair)
    return pair


def worker_id_and_count() -> tuple[int, int]:
    """Return the DataLoader worker's id and the number of workers, else WORKER and NUM_WORKERS, else (0, 1)."""
    if (worker := roles.data_worker()) is not None:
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


def _from_process_group() -> tuple[int, int] | None:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    return dist.get_rank(), dist.get_world_size()


def _from_launcher() -> tuple[int, int]:
    launch = place.current()
    return launch.rank, launch.world_size
