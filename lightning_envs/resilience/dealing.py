"""Deal the rest of an epoch to another number of ranks."""

import math
from array import array
from collections import Counter
from itertools import chain, cycle, islice, zip_longest
from typing import Any

import torch.distributed as dist
from torch.utils.data import BatchSampler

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
        # In another batch sampler, an attribute of that name may count tokens, and need not be all that it groups by.
        sampler.batch_size if type(sampler).__iter__ is BatchSampler.__iter__ else recorder.loader.batch_size,
    )
    return rest if hasattr(own[0], "__len__") else [sample for batch in rest for sample in batch]


def deal(
    batches: list[list[int]], used: "array[int]", rank: int, world_size: int, batch_size: int | None
) -> list[list[int]]:
    """Every rank gets the same number of batches, and at least one. Samples are repeated to fill them.

    No batch is smaller than the loader's own smallest: the script may not bear that, as with BatchNorm and one sample.
    """
    smallest = min(map(len, batches))
    # A loader's subclass may have put a batch sampler of its own in place.
    if batch_size is not None and max(map(len, batches)) > batch_size:
        batch_size = None
    unused = Counter(chain.from_iterable(batches)) - Counter(used)
    left: list[list[int]] = []
    for batch in batches:
        fresh: list[int] = []
        repeats: list[int] = []
        for sample in batch:
            unused[sample] -= 1
            (fresh if unused[sample] >= 0 else repeats).append(sample)
        if fresh:
            left.append(fresh if batch_size else (fresh + repeats)[: max(len(fresh), smallest)])
    left = left or batches[:1]
    if batch_size is None:
        # A batch sampler may have grouped these for a reason, such as their length.
        return list(islice(cycle(left), rank, len(left) + -len(left) % world_size, world_size))
    samples = list(chain.from_iterable(left))
    count = math.ceil(len(samples) / world_size)
    count += max(0, smallest - (count % batch_size or batch_size))
    # Samples that are already used fill up too, so that a short rest is not one sample many times over.
    own = list(islice(chain(samples, cycle(chain.from_iterable(batches))), rank, count * world_size, world_size))
    return [own[start : start + batch_size] for start in range(0, count, batch_size)]
