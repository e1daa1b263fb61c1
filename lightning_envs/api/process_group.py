"""A process group for plain PyTorch, from the same detection and rendezvous as the Trainer's."""

import atexit
import builtins
import contextlib
import multiprocessing
import os
import random
import sys
import warnings
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lightning_envs.api import guarding, place
from lightning_envs.core import program
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.rendezvous import gpus, group
from lightning_envs.runs import membership
from lightning_envs.session import session


def init_process_group(
    backend: str | None = None, *, quiet: bool = False, seed: int | None = None, timeout: float | None = None
) -> Launch:
    """Join the launcher's processes in torch's default process group; with no launcher, make a group of one.

    Args:
        backend: By default NCCL if there is a GPU, else Gloo.
        quiet: Silence `print` except on rank 0 or with `force=True`.
        seed: Seed Python, NumPy and torch with `seed + rank`.
        timeout: Seconds to wait for the other ranks. The default is LIGHTNING_ENVS_TIMEOUT.
    """
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, int)):
        raise LaunchError(f"seed={seed!r} is not valid. It must be a whole number.")
    launch = place.launch_to_join()
    if dist.is_initialized():
        launch = _adopt(launch)
    else:
        with session().telling_the_others(launch):
            launch = join(launch, backend, Deadline.start(timeout))
    if quiet:
        _silence_print(launch.rank)
    if seed is not None:
        _seed(seed + launch.rank)
    return launch


def use_spawn() -> None:
    """Make `spawn` the start method of multiprocessing, and so of DataLoader workers."""
    guarding.expect_a_warning()
    # Without allow_none, asking would itself fix the default.
    chosen = multiprocessing.get_start_method(allow_none=True)
    if chosen not in (None, "spawn"):
        warnings.warn(f"Changing the start method of multiprocessing from {chosen!r} to 'spawn'.", stacklevel=2)
    multiprocessing.set_start_method("spawn", force=True)


def join(
    launch: Launch, backend: str | None, deadline: Deadline, collective_timeout: timedelta | None = None
) -> Launch:
    visible = torch.cuda.device_count()
    backend = backend or ("nccl" if visible and dist.is_nccl_available() else "gloo")
    uses_nccl = "nccl" in backend.lower()
    if uses_nccl:
        gpus.check_enough(launch, visible, session().scheduler())
    rendezvous = session().meet(launch, deadline)
    launch = rendezvous.launch
    device = None
    if visible:
        if uses_nccl:
            gpus.check_enough(launch, visible, session().scheduler())
        device = torch.device("cuda", group.choose_gpu(rendezvous, visible, deadline))
        torch.cuda.set_device(device)
    gpu = gpus.hardware_name(device.index) if device is not None and uses_nccl else None
    group.agree(rendezvous, group.Intent(gpu=gpu), deadline)
    group.export_address(launch)
    membership.remember(launch, rendezvous.run_id, has_met=True)
    _export(launch)
    dist.init_process_group(
        backend,
        store=group.fresh_store(rendezvous, collective_timeout),
        rank=launch.rank,
        world_size=launch.world_size,
        timeout=collective_timeout,
        device_id=device if uses_nccl else None,
    )
    atexit.register(_leave, os.getpid())
    dist.barrier()
    return launch


def _adopt(launch: Launch) -> Launch:
    """Accept the group that is there already. Without a launcher, it is all that says who we are."""
    if launch.launcher is None and dist.get_world_size() > 1:
        return Launch(rank=dist.get_rank(), world_size=dist.get_world_size(), local_rank=0)
    group.check_existing(launch)
    return launch


def _export(launch: Launch) -> None:
    os.environ.update(
        RANK=str(launch.rank),
        WORLD_SIZE=str(launch.world_size),
        LOCAL_RANK=str(launch.local_rank),
        LOCAL_WORLD_SIZE=str(launch.local_world_size),
    )


def _leave(pid: int) -> None:
    # Destroying an NCCL group can wait for ranks that a failure has left in a collective.
    if os.getpid() == pid and dist.is_initialized() and not program.failed():
        dist.destroy_process_group()


def _silence_print(rank: int) -> None:
    original = getattr(builtins.print, "unsilenced", builtins.print)

    def print(*args: Any, force: bool = False, **kwargs: Any) -> None:
        # Text for a file is data, and tracebacks go to stderr through `print`.
        if rank == 0 or force or kwargs.get("file") not in (None, sys.stdout):
            original(*args, **kwargs)

    # Libraries such as numba look `print` up by its own module and name.
    print.__module__, print.__qualname__ = "builtins", "print"
    print.unsilenced = original  # type: ignore[attr-defined]
    builtins.print = print


def _seed(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed % 2**64)
    with contextlib.suppress(ImportError):
        import numpy

        numpy.random.seed(seed % 2**32)
