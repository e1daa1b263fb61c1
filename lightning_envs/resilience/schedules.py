"""Take learning rates and their schedulers back to an earlier moment."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from lightning_envs.resilience import model_state, torch_internals


class Schedules:
    """It calls none of the script's code, since it is made in runs that never save."""

    def __init__(self, optimizers: list[Any], schedulers: Iterable[Any]) -> None:
        tables = [*model_state.groups_of(optimizers), *_tables(schedulers)]
        self._kept = [(table, {key: _kept(value) for key, value in table.items()}) for table in tables]

    def put_back(self) -> None:
        for table, items in self._kept:
            table.update(items)


def _tables(schedulers: Iterable[Any]) -> Iterator[dict[str, Any]]:
    for scheduler in schedulers:
        yield getattr(scheduler, "__dict__", {})
        yield from _tables(torch_internals.inner_schedulers(scheduler))


def _kept(value: Any) -> Any:
    """A rate that is a tensor is changed in place."""
    return value.detach().clone() if type(value) is torch.Tensor and value.numel() == 1 else value
