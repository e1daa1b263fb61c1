"""The position of the fit loop in its data."""

import sys
from collections.abc import Callable
from typing import Any

import torch


def data_state(trainer: Any) -> dict[str, Any] | None:
    """This rank's position in its stateful loaders, with the batches that Lightning has fetched ahead."""
    loader = trainer.fit_loop._combined_loader
    if not (states := loader._state_dicts()):
        return None
    ahead = getattr(trainer.fit_loop._data_fetcher, "batches", []) if len(states) == len(loader.flattened) else []
    orders = [
        (order._sampler_list, generator.get_state() if generator else None)
        for order, generator in _drawn_orders(loader)
    ]
    return {"loaders": states, "fetched_ahead": list(ahead), "orders": orders, "random": torch.get_rng_state()}


def _drawn_orders(loader: Any) -> list[tuple[Any, Any]]:
    """Under DDP, Lightning wraps a sampler that it does not know, which hides that sampler's state from the loader."""
    samplers = (getattr(getattr(each, "batch_sampler", None), "sampler", None) for each in loader.flattened)
    orders: list[Any] = [getattr(sampler, "dataset", None) for sampler in samplers]
    return [(order, getattr(order._sampler, "generator", None)) for order in orders if hasattr(order, "_sampler_list")]


def _keep_order() -> None:
    """A function of the module, since spawned workers may be sent the sampler."""


def resume_mid_epoch(
    trainer: Any, fetcher: Any, state: dict[str, Any] | None, saved: dict[str, Any], *, in_validation: bool
) -> Callable[[], bool]:
    """Call this before the fetcher starts, and the result before the first batch, to learn whether to run it.

    Lightning guesses where a checkpoint was taken, and then skips or repeats parts of a step. We know where.
    """
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    # Lightning sets the epoch only after the workers have begun on the order of epoch 0.
    for loader in fit_loop._combined_loader.flattened:
        vars(sys.modules[type(fit_loop).__module__])["_set_sampler_epoch"](loader, trainer.current_epoch)
    pinned = _drawn_orders(fit_loop._combined_loader) if state is not None else []
    if state is not None:
        fit_loop._combined_loader._load_state_dicts(state["loaders"])
        for (order, generator), (indices, generator_state) in zip(pinned, state["orders"], strict=False):
            # Each new iterator would draw a new order.
            order._sampler_list, order.reset = indices, _keep_order
            if generator is not None and generator_state is not None:
                generator.set_state(generator_state)
    ahead = state["fetched_ahead"] if state is not None else []
    depth = getattr(fetcher, "prefetch_batches", 0)
    if ahead:
        fetcher.prefetch_batches = 0
    max_steps = epoch_loop.max_steps
    if in_validation and max_steps == trainer.global_step:
        # Or Lightning would return at once, without the last validation.
        epoch_loop.max_steps += 1

    def finish() -> bool:
        for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
            loop._restarting = False
        epoch_loop.max_steps, epoch_loop._batches_that_stepped = max_steps, saved["logged_steps"]
        trainer.accumulate_grad_batches = saved["accumulate_grad_batches"]
        if ahead:
            fetcher.batches, fetcher.prefetch_batches = list(ahead), depth
        for order, _ in pinned:
            vars(order).pop("reset", None)
        if state is not None:
            # The seeds of later epochs' samplers and workers come from it.
            torch.set_rng_state(state["random"])
        return not in_validation

    return finish
