"""Slurm's notation for lists of hosts, such as `gpu[08-11],login`."""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator

from lightning_envs.core.errors import LaunchError

MOST_HOSTS = 1_000_000
_LONGEST_RANGE = 65_536
_LONGEST_NAME = 255
_ITEM = re.compile(r"(?:[^\s,\[\]]+|\[[^\[\]]*\])+")
_BRACKET = re.compile(r"[\[\]]")
_GROUP = re.compile(r"\[([^\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})")

# The numbers of one range, and the width that they are padded to.
_Range = tuple[range, int]


def expand_hostlist(text: str) -> list[str]:
    """Return the names in a Slurm host list, in the order of `scontrol show hostnames`.

    Raises:
        LaunchError: If the list is malformed or has more than a million hosts.
    """
    items = []
    total = 0
    for literals, groups in _items(text):
        items.append((literals, groups))
        total += math.prod(sum(len(numbers) for numbers, _ in group) for group in groups)
        if total > MOST_HOSTS:
            raise _malformed(text, f"it has more than {MOST_HOSTS:,} hosts")
    return [name for literals, groups in items for name in _names(literals, groups)]


@functools.lru_cache(maxsize=1)
def first_host(text: str) -> str:
    """Return the first name without expanding the rest, which every rank of a large job would pay for."""
    for literals, groups in _items(text):
        name = literals[0]
        for ((numbers, width), *_), literal in zip(groups, literals[1:], strict=True):
            name += f"{numbers[0]:0{width}}{literal}"
        return name
    raise _malformed(text, "it is empty")


def compress_numbers(numbers: Iterable[int], width: int = 0) -> str:
    """Write numbers as ranges: `0-3,7`."""
    ranges = []
    for _, pairs in itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0]):
        run = [f"{number:0{width}}" for _, number in pairs]
        ranges.append(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}")
    return ",".join(ranges)


def compress_hosts(names: Iterable[str]) -> str:
    """Write a set of names in Slurm's notation."""
    families: dict[tuple[str, int], list[int]] = {}
    items = []
    for name in sorted(set(names)):
        if match := _NUMBERED.fullmatch(name):
            families.setdefault((match[1], len(match[2])), []).append(int(match[2]))
        else:
            items.append(name)
    for (stem, width), numbers in families.items():
        ranges = compress_numbers(numbers, width)
        items.append(f"{stem}{ranges}" if len(numbers) == 1 else f"{stem}[{ranges}]")
    return ",".join(items)


def _malformed(text: str, reason: str) -> LaunchError:
    return LaunchError(f"{text[:200]!r} is not a valid host list: {reason}. A valid one is 'gpu[08-11],login'.")


def _items(text: str) -> Iterator[tuple[list[str], list[list[_Range]]]]:
    """Yield each item as its bracket groups and the literal text around them."""
    end = 0
    for item in _ITEM.finditer(text):
        if _BRACKET.search(text, end, item.start()) or _BRACKET.match(text, item.end()):
            raise _malformed(text, "a bracket has no partner")
        end = item.end()
        parts = _GROUP.split(item[0])
        literals = parts[::2]
        groups = [[_range(text, part) for part in group.split(",")] for group in parts[1::2]]
        if sum(map(len, literals)) + len(groups) > _LONGEST_NAME:
            raise _malformed(text, f"a name is longer than {_LONGEST_NAME} characters")
        yield literals, groups
    if _BRACKET.search(text, end):
        raise _malformed(text, "a bracket has no partner")


def _range(text: str, part: str) -> _Range:
    match = _RANGE.fullmatch(part)
    if not match:
        raise _malformed(text, f"{part[:40]!r} is neither a number nor LOW-HIGH")
    low, high = int(match[1]), int(match[2] or match[1])
    if low > high:
        raise _malformed(text, f"the range {part} runs backwards")
    if high - low >= _LONGEST_RANGE:
        raise _malformed(text, f"the range {part} has more than Slurm's {_LONGEST_RANGE:,} hosts")
    return range(low, high + 1), len(match[1])


def _names(literals: list[str], groups: list[list[_Range]]) -> Iterator[str]:
    if not groups:
        yield literals[0]
        return
    *leading, last = (
        [f"{str(number).zfill(width)}{literal}" for numbers, width in group for number in numbers]
        for group, literal in zip(groups, literals[1:], strict=True)
    )
    # In Slurm's order the last group varies fastest, then the first, then the second.
    for backwards in itertools.product(*reversed(leading)):
        stem = literals[0] + "".join(reversed(backwards))
        yield from (stem + ending for ending in last)
