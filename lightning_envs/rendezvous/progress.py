"""Say now and then whom the job is waiting for."""

from collections.abc import Callable
from typing import Any

from lightning_envs.core.deadline import Deadline, Pending
from lightning_envs.core.launch import Launch
from lightning_envs.core.log import log

INTERVAL_SECONDS = 30.0


def say(deadline: Deadline, awaited: str) -> None:
    log.warning("After %.0f s of %g, still waiting for %s.", deadline.elapsed, deadline.seconds, awaited)


def speaks(launch: Launch) -> bool:
    """In rank 0's absence the last rank does, being the likeliest to be on another node."""
    return launch.rank == launch.world_size - 1


def wait(call: Pending[Any], deadline: Deadline, launch: Launch, awaited: Callable[[], str | None]) -> bool:
    while not call.wait(min(deadline.left, INTERVAL_SECONDS)):
        if deadline.passed:
            return False
        if speaks(launch) and (who := awaited()):
            say(deadline, who)
    return True
