"""Say now and then whom the job is waiting for."""

from collections.abc import Callable
from typing import Any

from lightning_envs.core.deadline import Background, Deadline
from lightning_envs.core.launch import Launch
from lightning_envs.core.log import log

INTERVAL_SECONDS = 30.0


def say(deadline: Deadline, awaited: str) -> None:
    log.warning("After %.0f s of %g, still waiting for %s.", deadline.elapsed, deadline.seconds, awaited)


def wait(call: Background[Any], deadline: Deadline, launch: Launch, awaited: Callable[[], str | None]) -> bool:
    """Wait for `call`. In rank 0's absence the last rank speaks, being the likeliest to be on another node."""
    while not call.wait(min(deadline.left, INTERVAL_SECONDS)):
        if deadline.passed:
            return False
        if launch.rank == launch.world_size - 1 and (who := awaited()):
            say(deadline, who)
    return True
