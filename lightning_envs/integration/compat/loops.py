"""Where the fit loop is, and the places in it that no hook of a callback reaches."""

import signal
import sys
from typing import Any

from lightning_envs.integration.compat.patching import START_CHILDREN, Around, check_state, lookup, wrap_all


def wrap_training(
    package: str,
    *,
    start_children: Around,
    restore: Around,
    register_handlers: Around,
    select_fetcher: Around,
    run_batch: Around,
) -> None:
    epoch_loop = "loops.training_epoch_loop:_TrainingEpochLoop"
    checkpoints = "trainer.connectors.checkpoint_connector:_CheckpointConnector"
    for path in (
        f"{epoch_loop}._should_accumulate",
        f"{checkpoints}._hpc_resume_path",
        "loops.fit_loop:_set_sampler_epoch",
        "utilities.combined_loader:CombinedLoader._state_dicts",
        "utilities.combined_loader:CombinedLoader._load_state_dicts",
    ):
        lookup(package, path)
    for path, names in {
        epoch_loop: ("_batches_that_stepped", "_restarting", "max_steps", "val_loop"),
        "trainer.trainer:Trainer": ("_signal_connector",),
        "loops.fit_loop:_FitLoop": ("_combined_loader", "_data_fetcher"),
        "loops.fetchers:_PrefetchDataFetcher": ("batches", "prefetch_batches"),
    }.items():
        check_state(package, path, names)
    wrap_all(
        package,
        "training",
        {
            START_CHILDREN: start_children,
            f"{checkpoints}._restore_modules_and_callbacks": restore,
            "trainer.connectors.signal_connector:_SignalConnector.register_signal_handlers": register_handlers,
            "loops.fit_loop:_select_data_fetcher": select_fetcher,
            f"{epoch_loop}.advance": run_batch,
        },
    )


def is_accumulating(trainer: Any) -> bool:
    return bool(trainer.fit_loop.epoch_loop._should_accumulate())


def logged_steps(trainer: Any) -> int:
    """The step that loggers are given."""
    return int(trainer.fit_loop.epoch_loop._batches_that_stepped)


def sigterm_exit(trainer: Any) -> BaseException:
    """Scripts look for Lightning's own flag and exception, which by itself has the exit status 0."""
    connector = trainer._signal_connector
    connector.received_sigterm = True
    package = type(connector).__module__.removesuffix(".trainer.connectors.signal_connector")
    exception: BaseException = sys.modules[f"{package}.utilities.exceptions"].SIGTERMException(128 + signal.SIGTERM)
    return exception
