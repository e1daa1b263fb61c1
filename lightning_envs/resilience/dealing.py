"""Deal the rest of an epoch to another number of ranks."""

from array import array
from collections import Counter
from itertools import chain, cycle, islice, zip_longest
from typing import Any

import torch.distributed as dist

from lightning_envs.resilience import torch_internals
from lightning_envs.resilience.loader_recorders import IndexRecorder
from lightning_envs.resilience.passes import as_samples


def rest_of_epoch(recorder: IndexRecorder, recorded: dict[str, Any], used: bytes, world_size: int) -> list[Any] | None:
    """This rank's indices for the samples not in `used`, or None if they are not whole numbers. All ranks call this.

    `recorded` is one earlier rank's pass: its random states make a weighted sampler draw the same samples again.
    """
    sampler = torch_internals.index_sampler(recorder.loader)
    recorder.generators().write(recorded["opening"])
    recorder.drawing_generators().write(recorded["journal"].get(0, {}))
    own = list(sampler)
    of_ranks: list[Any] = [own] * world_size
    if world_size > 1:
        dist.all_gather_object(of_ranks, own)
    batches = [as_samples(index) for step in zip_longest(*of_ranks) for index in step if index is not None]
    if not batches or any(batch is None for batch in batches):
        return None
    rest = deal(
        [list(batch or ()) for batch in batches],
        array("q", used),
        dist.get_rank() if world_size > 1 else 0,
        world_size,
        recorder.loader.batch_size or getattr(sampler, "batch_size", None),
        full=bool(getattr(sampler, "drop_last", False)),
    )
    return rest if hasattr(own[0], "__len__") else [sample for batch in rest for sample in batch]


def deal(
    batches: list[list[int]], used: "array[int]", rank: int, world_size: int, batch_size: int | None, *, full: bool
) -> list[list[int]]:
    """Every rank gets the same number of batches, and at least one. Samples are repeated to fill them."""
    unused = Counter(chain.from_iterable(batches)) - Counter(used)
    left: list[list[int]] = []
    for batch in batches:
        left.append([])
        for sample in batch:
            if unused[sample] > 0:
                unused[sample] -= 1
                left[-1].append(sample)
    left = [batch for batch in left if batch] or batches[:1]
    if batch_size is None:
        # A batch sampler may have grouped these for a reason, such as their length.
        return _filled(left, world_size)[rank::world_size]
    own = _filled(list(chain.from_iterable(left)), world_size * (batch_size if full else 1))[rank::world_size]
    return [own[start : start + batch_size] for start in range(0, len(own), batch_size)]


def _filled(items: list[Any], multiple: int) -> list[Any]:
    return list(islice(cycle(items), len(items) + -len(items) % multiple))
