"""What `self.log` has gathered in the epoch so far, and the latest values that callbacks read."""

import dataclasses
import functools
import sys
from typing import Any

import torch

_LATEST = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_SUMS = ("value", "cumulated_batch_size")


def latest(trainer: Any) -> dict[str, Any]:
    connector = trainer._logger_connector
    values = {name: dict(getattr(connector, name)) for name in _LATEST}
    return {**values, "_first_loop_iter": connector._first_loop_iter, "_current_fx": connector._current_fx}


def set_latest(trainer: Any, saved: dict[str, Any]) -> None:
    vars(trainer._logger_connector).update(saved)


def gathered(trainer: Any) -> dict[str, dict[str, Any]]:
    states = {}
    for key, result in trainer.fit_loop.epoch_loop._results.items():
        meta = {field.name: getattr(result.meta, field.name) for field in dataclasses.fields(result.meta)}
        sync = meta.pop("_sync")
        states[key] = {
            "meta": {**meta, "reduce_fx": result.meta.reduce_fx.__name__},
            "sync": {"_should": sync.should, "rank_zero_only": sync.rank_zero_only},
            "has_reset": result.has_reset,
            "last": result._forward_cache,
            # None for a torchmetrics object, which is saved with the module's others.
            "sums": {name: getattr(result, name) for name in _SUMS if hasattr(result, name)}
            if result.is_tensor
            else None,
        }
    return states


def set_gathered(trainer: Any, saved: dict[str, dict[str, Any]]) -> None:
    results = trainer.fit_loop.epoch_loop._results
    names = vars(sys.modules[type(results).__module__])
    results.clear()
    for key, state in saved.items():
        meta = _yielding(names["_Metadata"])(**state["meta"])
        meta.sync = names["_Sync"](fn=trainer.strategy.reduce, **state["sync"])
        result = names["_ResultMetric"](meta, state["sums"] is not None)
        if state["sums"] is not None:
            vars(result).update({name: value.detach() for name, value in state["sums"].items()})
        elif (metric := _submodule(trainer.lightning_module, meta.metric_attribute)) is not None:
            result.value = metric
        else:
            continue
        result.has_reset, result._forward_cache, result._update_count = state["has_reset"], state["last"], 1
        results[key] = result.to(trainer.strategy.root_device)


def _submodule(module: torch.nn.Module, name: str | None) -> Any:
    return dict(module.named_modules()).get(name or "-")


@functools.cache
def _yielding(cls: type) -> type:
    """Lightning refuses a key that is logged with other arguments than before. The script's next call decides them."""

    def adopt(self: Any, other: Any) -> bool:
        vars(self).update(vars(other))
        self.__class__ = cls
        return True

    return type(cls.__name__, (cls,), {"__eq__": adopt})
