"""One value for all ranks, before any process group exists."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Literal, TypeVar, cast

from lightning_envs.api import guarding, place
from lightning_envs.core import values
from lightning_envs.core.deadline import Deadline, timeout_seconds
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.runs import kept
from lightning_envs.session import session

T = TypeVar("T")


def share(
    name: str,
    make: Callable[[], T],
    *,
    scope: Literal["job", "node"] = "job",
    keep_in: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
) -> T:
    """Call `make` once, on rank 0, and return its result on every rank. Every rank must make the call.

    Args:
        name: Identifies the value. A later call with the same name returns the same value.
        make: Returns JSON of at most 1 MiB.
        scope: With "node", `make` is called once on each node, on local rank 0.
        keep_in: A folder in which the value is kept for the run, across restarts and requeues.
        timeout: Seconds to wait for the other ranks and for `make`. The default is LIGHTNING_ENVS_TIMEOUT.
    """
    values.check_name(name)
    if scope not in ("job", "node"):
        raise LaunchError(f'scope={scope!r} is not valid. It must be "job" or "node".')
    if not callable(make):
        raise LaunchError(f"share({name!r}, ...) needs a function that makes the value.\nWrite `lambda: ...`.")
    seconds = timeout_seconds(timeout)
    launch, shared = place.launch_to_join(), session().shared
    key = f"{scope}/{name}"

    def produce(node_rank: int | None) -> str:
        def made() -> str:
            return values.encode(name, make())

        node = node_rank if scope == "node" else None
        return made() if keep_in is None else kept.load_or_make(keep_in, run_id(), name, node, made)

    topic = f"share({name!r}, scope={scope!r})"
    with session().broadcasts.lock_for(topic):
        if (text := shared.recall(key, launch)) is None:
            text = produce(0) if launch.world_size == 1 else _share_among(launch, topic, scope, produce, seconds)
            shared.remember(key, text, launch)
    return cast(T, json.loads(text))


def run_id() -> str:
    """Return a short name, safe in a path, that is the same on all ranks and across restarts and requeues."""
    guarding.expect_a_warning()
    return session().identity.named() or session().run_id(place.launch_to_join())


def run_dir(root: str | os.PathLike[str]) -> Path:
    """Create this run's folder inside `root`, and return its absolute path."""
    return kept.run_folder(root, run_id())


def _share_among(launch: Launch, topic: str, scope: str, produce: Callable[[int | None], str], seconds: float) -> str:
    broadcasts, deadline = session().broadcasts, Deadline(seconds)
    broadcasts.check_not_making(topic)
    rendezvous = session().meet(launch, deadline)
    own = rendezvous.launch
    makes = (own.local_rank if scope == "node" else own.rank) == 0
    offer, failure = broadcasts.offer(topic, lambda: produce(own.node_rank)) if makes else ({}, None)
    with session().telling_the_others(launch, unless=lambda: rendezvous.failure is None):
        try:
            text = broadcasts.exchange(
                rendezvous, topic, {**offer, "group": own.node_rank if scope == "node" else 0}, deadline
            )
        except LaunchError:
            if failure is None:
                raise
    if failure is not None:
        raise failure
    return text
