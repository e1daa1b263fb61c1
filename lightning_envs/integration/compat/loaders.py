"""The fit loop's loaders, and the fetcher that draws from them."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

TRAINING, VALIDATION = "training", "validation"
_STAND_INS = "_lightning_envs_stand_ins"


def _loop(trainer: Any, stage: str) -> Any:
    return trainer.fit_loop if stage == TRAINING else trainer.fit_loop.epoch_loop.val_loop


def stage_of(trainer: Any, loop: Any) -> str | None:
    return next((stage for stage in (TRAINING, VALIDATION) if loop is _loop(trainer, stage)), None)


def combined(trainer: Any, stage: str) -> Any:
    """The CombinedLoader, or None before it is built."""
    return _loop(trainer, stage)._combined_loader


def flattened(trainer: Any, stage: str) -> list[Any]:
    return list(getattr(combined(trainer, stage), "flattened", ()))


def count_in_turn(loop: Any) -> int:
    """How many loaders a validation goes through one after another. In the other modes they count as one."""
    return int(loop.num_dataloaders) if loop._is_sequential else 1


def source(trainer: Any, stage: str) -> Any:
    """The module or data module whose hook builds the loaders, or None if the script passed them."""
    data_source = _loop(trainer, stage)._data_source
    return data_source.instance if data_source.is_module() else None


def passed(trainer: Any) -> Any:
    """What the script gave `fit` to train on: loaders, or their source."""
    return trainer.fit_loop._data_source.instance


def will_build(trainer: Any, stage: str) -> bool:
    loop = _loop(trainer, stage)
    is_due = loop._should_reload_train_dl if stage == TRAINING else loop._should_reload_val_dl
    return loop._combined_loader is None or bool(is_due)


def forget(trainer: Any, stage: str) -> None:
    _loop(trainer, stage)._combined_loader = None


def build(trainer: Any, stage: str) -> None:
    trainer.fit_loop._combined_loader_states_to_load = []
    trainer.validating = stage == VALIDATION
    _loop(trainer, stage).setup_data()
    trainer.training = True


def stand_in(combined_loader: Any, stand_ins: list[Any] | None) -> None:
    """Have Lightning iterate over these in place of the loaders. The script still sees the loaders."""
    vars(combined_loader).pop(_STAND_INS, None)
    if stand_ins is not None:
        setattr(combined_loader, _STAND_INS, stand_ins)


def iterate(original: Callable[[Any], Any], combined_loader: Any) -> Any:
    loaders, stand_ins = combined_loader._flattened, getattr(combined_loader, _STAND_INS, ())
    if len(stand_ins) == len(loaders):
        pairs = zip(stand_ins, loaders, strict=True)
        combined_loader._flattened = [each if getattr(each, "loader", None) is own else own for each, own in pairs]
    try:
        return original(combined_loader)
    finally:
        combined_loader._flattened = loaders


def set_sampler_epoch(trainer: Any) -> None:
    for loader in flattened(trainer, TRAINING):
        vars(sys.modules[type(trainer.fit_loop).__module__])["_set_sampler_epoch"](loader, trainer.current_epoch)


def ends_with_shortest(trainer: Any) -> bool:
    return bool(combined(trainer, TRAINING)._mode == "min_size")


def fetcher_state(trainer: Any) -> dict[str, Any]:
    """With no length to go by, Lightning fetches a batch ahead."""
    fetcher, mode = trainer.fit_loop._data_fetcher, combined(trainer, TRAINING)._iterator
    return {
        "fetched": fetcher.fetched,
        "done": fetcher.done,
        "ahead": list(getattr(fetcher, "batches", ())),
        "index": mode._idx,
        "consumed": list(getattr(mode, "_consumed", ())),
    }


def set_fetcher(trainer: Any, iterators: list[Iterator[Any]], state: dict[str, Any]) -> None:
    fetcher, mode = trainer.fit_loop._data_fetcher, combined(trainer, TRAINING)._iterator
    fetcher.fetched, fetcher.done, fetcher.batches = state["fetched"], state["done"], list(state["ahead"])
    mode.iterators, mode._idx = iterators, state["index"]
    mode._consumed = state["consumed"] if len(state["consumed"]) == len(iterators) else [False] * len(iterators)


def restart_fetcher(trainer: Any, batch: int) -> None:
    """Begin new passes, and count their first batch as number `batch`."""
    iter(trainer.fit_loop._data_fetcher).fetched += batch


def drawn_orders(trainer: Any) -> list[tuple[Any, Any]]:
    return [
        (order._sampler_list, generator.get_state() if generator else None) for order, generator in _orders(trainer)
    ]


def pin_orders(trainer: Any, saved: list[tuple[Any, Any]]) -> Callable[[], object]:
    """Each new iterator would draw a new order. Return the function that lets them again."""
    orders = _orders(trainer)
    for (order, generator), (indices, generator_state) in zip(orders, saved, strict=False):
        order._sampler_list, order.reset = indices, _keep_order
        if generator is not None and generator_state is not None:
            generator.set_state(generator_state)
    return lambda: [vars(order).pop("reset", None) for order, _ in orders]


def _orders(trainer: Any) -> list[tuple[Any, Any]]:
    """Under DDP, Lightning wraps a sampler that it does not know, which hides that sampler's state from the loader."""
    loaders = flattened(trainer, TRAINING)
    samplers = (getattr(getattr(each, "batch_sampler", None), "sampler", None) for each in loaders)
    orders: list[Any] = [getattr(sampler, "dataset", None) for sampler in samplers]
    return [(order, getattr(order._sampler, "generator", None)) for order in orders if hasattr(order, "_sampler_list")]


def _keep_order() -> None:
    """A function of the module, since spawned workers may be sent the sampler."""
