"""Take learning rates and their schedulers back to an earlier moment."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from lightning_envs.resilience import model_state, torch_internals

# Other settings may describe the weights: a schedule-free optimizer notes there which of two forms they are in.
_SCHEDULED = ("lr", "momentum", "betas", "weight_decay")


class Schedules:
    """It calls none of the script's code, since it is made in runs that never save."""

    def __init__(self, optimizers: list[Any], schedulers: Iterable[Any]) -> None:
        self._kept = [(group, _copy(group, _SCHEDULED)) for group in model_state.groups_of(optimizers)]
        self._kept += [(table, _copy(table, table)) for table in _tables(schedulers)]

    def put_back(self) -> None:
        for table, items in self._kept:
            table.update(items)


def _tables(schedulers: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for scheduler in schedulers:
        yield getattr(scheduler, "__dict__", {})
        yield from _tables(torch_internals.inner_schedulers(scheduler))


def _copy(table: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    """A rate that is a tensor is changed in place."""
    items = {key: table[key] for key in keys if key in table}
    return items | {
        key: each.clone() for key, each in items.items() if type(each) is torch.Tensor and each.numel() == 1
    }
