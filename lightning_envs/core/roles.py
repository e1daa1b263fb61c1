"""Tell a rank's own process from the workers and trials that only inherit its variables."""

import sys
import traceback
from typing import Any


def is_multiprocessing_child() -> bool:
    module = sys.modules.get("multiprocessing.process")
    if module is None:
        return False
    # A spawned child has no parent yet while it imports the main script.
    return module.parent_process() is not None or getattr(module.current_process(), "_inheriting", False)


def data_worker() -> Any:
    """torch's description of this DataLoader worker, or None."""
    data = sys.modules.get("torch.utils.data")
    return None if data is None else data.get_worker_info()


def is_worker_of_a_server() -> bool:
    """Tell a Ray or Dask worker or a notebook kernel, which only inherits the variables of its server's step.

    Their own variables would not do: a launcher started from a notebook inherits them too.
    """
    ray = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    dask = getattr(sys.modules.get("distributed.worker"), "Worker", None)
    kernel = getattr(sys.modules.get("ipykernel.kernelapp"), "IPKernelApp", None)
    ray_worker_mode = 1
    return bool(
        getattr(ray, "mode", None) == ray_worker_mode
        or getattr(dask, "_instances", None)
        or (kernel is not None and kernel.initialized())
    )


def is_in_a_trial() -> bool:
    """Tell whether Optuna is calling. Each task of such a search runs trials of its own."""
    return "optuna" in sys.modules and any(
        frame.f_globals.get("__name__", "").startswith("optuna.study.") for frame, _ in traceback.walk_stack(None)
    )
