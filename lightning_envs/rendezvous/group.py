"""The last checks before a process group forms, and the store that it forms on."""

import atexit
import json
import os
import time
from collections import Counter
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from lightning_envs.core import files
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.core.log import log
from lightning_envs.rendezvous import addresses, gpus
from lightning_envs.rendezvous.exchange import Post
from lightning_envs.rendezvous.rendezvous import Rendezvous

_LONGEST_QUOTE = 300
_SECONDS_FOR_GLOO = 0.1


class Intent(NamedTuple):
    """What one rank is about to do."""

    # How many ranks this task becomes.
    siblings: int = 1
    # The GPU that NCCL will use.
    gpu: str | None = None
    # What must be the same on all ranks, from `summarise`, by what it is called in an error.
    alike: dict[str, list[str]] | None = None
    handles_preemption: bool = False


def summarise(value: object) -> list[str]:
    """A digest to compare, and a short text to show."""
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True)
    return [files.digest(text), text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."]


def agree(rendezvous: Rendezvous, intent: Intent, deadline: Deadline) -> bool:
    """Raise on all ranks unless their intents fit together. Return whether all of them handle pre-emption."""
    atexit.unregister(_let_gloo_finish)
    atexit.register(_let_gloo_finish)
    return bool(rendezvous.ask("the start of the process group", intent, _judge, deadline))


def _let_gloo_finish() -> None:
    """Its threads need the GIL to free the last collective's tensors, and abort the process if Python is exiting."""
    if dist.is_initialized():
        time.sleep(_SECONDS_FOR_GLOO)


def choose_gpu(rendezvous: Rendezvous, visible: int, deadline: Deadline) -> int:
    """Return the index of this rank's GPU. All ranks call this."""

    def places(posts: list[Post]) -> list[int]:
        sharers: Counter[str] = Counter()
        found = {}
        for post in sorted(posts, key=lambda post: post.data[0]):
            found[post.rank] = sharers[post.data[1]]
            sharers[post.data[1]] += 1
        return [found[post.rank] for post in posts]

    launch = rendezvous.launch
    seen = files.digest(launch.node_rank, gpus.visible_hardware(launch, visible))
    place = rendezvous.ask("the choice of GPUs", [launch.local_rank, seen], places, deadline)
    return gpus.device_index(launch, visible, place)


def check_existing(launch: Launch) -> None:
    """Lightning would use a group that the script made without looking at it."""
    if dist.is_initialized() and (dist.get_rank(), dist.get_world_size()) != (launch.rank, launch.world_size):
        raise LaunchError(
            f"This process is rank {launch.rank} of {launch.world_size}, but it already has a process group as rank "
            f"{dist.get_rank()} of {dist.get_world_size()}.\nRemove the script's own call of init_process_group."
        )


def fresh_store(rendezvous: Rendezvous, timeout: timedelta | None) -> dist.Store:
    """torch uses the same keys for every group, and would read those of a destroyed one or a dead attempt."""
    if timeout is not None:
        rendezvous.client.store.set_timeout(timeout)
    rendezvous.groups_formed += 1
    return dist.PrefixStore(
        f"{rendezvous.client.prefix}{rendezvous.nonce}/{rendezvous.groups_formed}", rendezvous.client.store
    )


def export_address(launch: Launch) -> None:
    """As Lightning would."""
    if not dist.is_initialized():
        os.environ.update(MASTER_ADDR=str(launch.main_address), MASTER_PORT=str(launch.main_port))


def announce(launch: Launch) -> None:
    place = addresses.endpoint(launch.main_address or "", launch.main_port or 0)
    nodes = f"{launch.num_nodes} node{'s' * (launch.num_nodes != 1)}"
    log.info("%s, %d processes on %s, main address %s", launch.launcher, launch.world_size, nodes, place)


def _judge(posts: list[Post]) -> list[bool]:
    intents = [Intent(*post.data) for post in posts]
    owners: dict[tuple[str, str], int] = {}
    for post, intent in zip(posts, intents, strict=True):
        if intent.siblings != intents[0].siblings:
            raise LaunchError(
                f"The ranks disagree on the world size: {posts[0].host} would run {intents[0].siblings} processes and "
                f"{post.host} {intent.siblings}.\n"
                "Pass the same `devices` on every node, or start one task for each GPU."
            )
        if intent.gpu is not None and (owner := owners.setdefault((post.host, intent.gpu), post.rank)) != post.rank:
            on_host = [other.gpu for other, p in zip(intents, posts, strict=True) if p.host == post.host]
            raise LaunchError(
                f"Ranks {owner} and {post.rank} would both use GPU {intent.gpu} on {post.host}, which NCCL does not "
                f"allow: {len(on_host)} processes there have {len(set(on_host))} GPU(s).\n"
                "Start one process for each GPU; under Slurm, use `--gpus-per-node` without `--gpu-bind`."
            )
        _check_alike(intents[0].alike or {}, intent.alike or {}, post.rank)
    return [all(intent.handles_preemption for intent in intents)] * len(posts)


def _check_alike(first: dict[str, list[str]], other: dict[str, list[str]], rank: int) -> None:
    for what in first:
        if what in other and first[what][0] != other[what][0]:
            raise LaunchError(
                f"These tasks look like a sweep, and were not merged into one job: their {what} differ.\n"
                'Set LIGHTNING_ENVS=independent to run each alone, or pass strategy="ddp" to train them together.\n'
                f"  rank 0: {first[what][1]}\n  rank {rank}: {other[what][1]}"
            )
