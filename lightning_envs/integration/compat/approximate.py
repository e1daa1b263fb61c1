"""Resume at the right step, with only stateful loaders in their place.

For checkpoints of format 1, and wherever the data could not be recorded.
"""

from collections.abc import Callable
from typing import Any

import torch

from lightning_envs.integration.compat import loaders


def data_state(trainer: Any) -> dict[str, Any] | None:
    """This rank's position in its stateful loaders, with the batches that Lightning has fetched ahead."""
    loader = trainer.fit_loop._combined_loader
    if not (states := loader._state_dicts()):
        return None
    ahead = getattr(trainer.fit_loop._data_fetcher, "batches", []) if len(states) == len(loader.flattened) else []
    orders = loaders.drawn_orders(trainer)
    return {"loaders": states, "fetched_ahead": list(ahead), "orders": orders, "random": torch.get_rng_state()}


def loop_state(trainer: Any) -> dict[str, Any]:
    """As JSON: what Lightning's checkpoint leaves out, or restores wrongly."""
    latest = trainer._logger_connector._callback_metrics
    metrics = {name: torch.as_tensor(value) for name, value in latest.items()}
    return {
        "logged_steps": trainer.fit_loop.epoch_loop._batches_that_stepped,
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "should_stop": bool(trainer.should_stop),
        "metrics": {name: float(value) for name, value in metrics.items() if value.numel() == 1},
    }


def resume_mid_epoch(
    trainer: Any, fetcher: Any, state: dict[str, Any] | None, saved: dict[str, Any], *, in_validation: bool
) -> Callable[[], bool]:
    """Call this before the fetcher starts, and the result before the first batch, to learn whether to run it.

    Lightning guesses where a checkpoint was taken, and then skips or repeats parts of a step. We know where.
    """
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    # Lightning sets the epoch only after the workers have begun on the order of epoch 0.
    loaders.set_sampler_epoch(trainer)
    unpin = loaders.pin_orders(trainer, state["orders"] if state is not None else [])
    if state is not None:
        fit_loop._combined_loader._load_state_dicts(state["loaders"])
    ahead = state["fetched_ahead"] if state is not None else []
    depth = getattr(fetcher, "prefetch_batches", 0)
    if ahead:
        fetcher.prefetch_batches = 0
    max_steps = epoch_loop.max_steps
    if in_validation and max_steps == trainer.global_step:
        # Or Lightning would return at once, without the last validation.
        epoch_loop.max_steps += 1

    def finish() -> bool:
        trainer.should_stop = saved["should_stop"]
        for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
            loop._restarting = False
        epoch_loop.max_steps, epoch_loop._batches_that_stepped = max_steps, saved["logged_steps"]
        trainer.accumulate_grad_batches = saved["accumulate_grad_batches"]
        if ahead:
            fetcher.batches, fetcher.prefetch_batches = list(ahead), depth
        unpin()
        if state is not None:
            # The seeds of later epochs' samplers and workers come from it.
            torch.set_rng_state(state["random"])
        return not in_validation

    return finish
