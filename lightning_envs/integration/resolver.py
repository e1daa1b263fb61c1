"""Let a Hydra or OmegaConf config say `${run_id:}`, with no edit to the script."""

import functools
import sys
from typing import Any


def offer() -> None:
    """It is a fallback and is never registered, so a script can still register its own under that name."""
    omegaconf = sys.modules["omegaconf"]
    evaluate = getattr(getattr(omegaconf, "Container", None), "_evaluate_custom_resolver", None)
    if evaluate is None or hasattr(evaluate, "offers_run_id"):
        return

    @functools.wraps(evaluate)
    def evaluate_with_run_id(container: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("inter_type") == "run_id" and not omegaconf.OmegaConf.has_resolver("run_id"):
            from lightning_envs.api.sharing import run_id

            return run_id()
        return evaluate(container, *args, **kwargs)

    vars(evaluate_with_run_id)["offers_run_id"] = True
    omegaconf.Container._evaluate_custom_resolver = evaluate_with_run_id
