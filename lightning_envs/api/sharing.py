"""One value for all ranks, before any process group exists."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar, cast

from lightning_envs.core import values
from lightning_envs.core.deadline import Deadline, timeout_seconds
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.launch import Launch
from lightning_envs.launchers import detection
from lightning_envs.runs import handover, identity, kept

if TYPE_CHECKING:
    from lightning_envs.rendezvous.exchange import Post
    from lightning_envs.rendezvous.roll_call import Rendezvous

T = TypeVar("T")
_making: list[str] = []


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
    launch = _launch()
    key = f"{scope}/{name}"

    def produce(node_rank: int | None) -> str:
        def made() -> str:
            return values.encode(name, make())

        node = node_rank if scope == "node" else None
        return made() if keep_in is None else kept.load_or_make(keep_in, run_id(), name, node, made)

    if (text := handover.recall(key, launch)) is None:
        if launch.world_size == 1:
            text = produce(0)
        else:
            text = _share_among(launch, f"share({name!r}, scope={scope!r})", scope, produce, seconds)
        handover.remember(key, text)
    return cast(T, json.loads(text))


def run_id() -> str:
    """Return a short name, safe in a path, that is the same on all ranks and across restarts and requeues."""
    if (value := identity.override()) is not None:
        return value
    launch = _launch()
    if (value := handover.recall(handover.RUN_ID, launch)) is None:
        value = handover.known_run_id(launch)
        value = value or (
            identity.of_lone_process() if launch.world_size == 1 else _meet(launch, Deadline.start()).run_id
        )
        handover.remember(handover.RUN_ID, value)
    return value


def run_dir(root: str | os.PathLike[str]) -> Path:
    """Create this run's folder inside `root`, and return its absolute path."""
    return kept.run_folder(root, run_id())


def _launch() -> Launch:
    try:
        return detection.current()
    except LaunchError:
        from lightning_envs.rendezvous import roll_call

        return roll_call.detect_for_all(detection.current)


def _meet(launch: Launch, deadline: Deadline) -> "Rendezvous":
    # Imported late: a lone process needs no torch.
    from lightning_envs.rendezvous import roll_call

    data = sys.modules.get("torch.utils.data")
    if roll_call.held(launch) is None and data is not None and data.get_worker_info() is not None:
        raise LaunchError("A DataLoader worker cannot meet the other ranks.\nMake this call before the workers start.")
    return roll_call.meet(launch, deadline)


def _share_among(launch: Launch, topic: str, scope: str, produce: Callable[[int | None], str], seconds: float) -> str:
    from lightning_envs.rendezvous import roll_call

    if _making:
        raise LaunchError(
            f"{topic} was called inside the `make` of {_making[0]}, which only one rank runs.\nCall it beforehand."
        )
    deadline = Deadline(seconds)
    rendezvous = _meet(launch, deadline)
    place = rendezvous.launch
    group = place.node_rank if scope == "node" else 0
    offer: dict[str, object] = {"group": group}
    failure = None
    if (place.local_rank if scope == "node" else place.rank) == 0:
        _making.append(topic)
        try:
            offer["value"] = produce(place.node_rank)
        except BaseException as error:
            failure = error
        finally:
            _making.clear()
    if failure is not None:
        offer["failure"] = f"{type(failure).__name__}: {failure}"[:2000]
    with roll_call.telling_the_others(launch):
        try:
            answer = rendezvous.ask(topic, offer, _distribute, deadline)
        except LaunchError:
            if failure is None:
                raise
    if failure is not None:
        raise failure
    if not isinstance(answer, str):
        raise LaunchError(f"{topic} failed on rank {answer['rank']} ({answer['host']}): {answer['failure']}")
    return answer


def _distribute(posts: "list[Post]") -> list[object]:
    for post in posts:
        if "failure" in post.data:
            return [{"rank": post.rank, "host": post.host, "failure": post.data["failure"]}] * len(posts)
    made = {post.data["group"]: post.data["value"] for post in posts if "value" in post.data}
    return [made[post.data["group"]] for post in posts]
