"""The one conversation that ranks have: each participant posts to rank 0, the coordinator, which answers each.

A post holds the messages of one rank, or of all that have gathered on a host. It takes the next numbered slot, and the
reply comes under that number. No number is used twice, so keys that survive a restart in torchrun's store are never
read as new.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_envs.core.errors import LaunchError
from lightning_envs.launchers.hostlist import compress_numbers

LONGEST_ERROR = 4000
# How far a failure may run past the deadline in order to tell the others.
PARTING_SECONDS = 0.4


@dataclass(frozen=True)
class Post:
    rank: int
    host: str
    data: Any


@dataclass(frozen=True)
class Question:
    """What all ranks are waiting at. Only the coordinator calls the two functions."""

    topic: str
    data: object
    # From all posts, in rank order, to an answer for each rank.
    answer: Callable[[list[Post]], list[Any]]
    # From the missing ranks and the posts so far, to what is known of where those ranks are.
    locate: Callable[[list[int], list[Post]], str]


def name_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {compress_numbers(ranks)}"


def out_of_step(topic: str, rank: int, its_topic: object) -> LaunchError:
    return LaunchError(
        f"Rank 0 is at {topic}, but rank {rank} is at {its_topic}; each would wait for the other."
        "\nMake the same calls on every rank, in the same order."
    )


def rank_failed(rank: int, host: str, cause: object) -> str:
    return f"Rank {rank} on {host} failed: {cause}"


def describe_error(error: BaseException) -> str:
    return (str(error) if isinstance(error, LaunchError) else repr(error))[:LONGEST_ERROR]
