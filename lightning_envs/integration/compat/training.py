"""The places in a fit that no hook of a callback reaches, and the private names that we read and write there."""

from lightning_envs.integration.compat.patching import START_CHILDREN, Around, check_state, lookup, wrap_all

_FIT_LOOP = "loops.fit_loop:_FitLoop"
_EPOCH_LOOP = "loops.training_epoch_loop:_TrainingEpochLoop"
_VALIDATION_LOOP = "loops.evaluation_loop:_EvaluationLoop"
_CHECKPOINTS = "trainer.connectors.checkpoint_connector:_CheckpointConnector"
_MODEL_CHECKPOINT = "callbacks.model_checkpoint:ModelCheckpoint"
_COMBINED = "utilities.combined_loader:CombinedLoader"
_RESULTS = "trainer.connectors.logger_connector.result"

_NAMES = (
    f"{_EPOCH_LOOP}._should_accumulate",
    f"{_CHECKPOINTS}._hpc_resume_path",
    f"{_CHECKPOINTS}.dump_checkpoint",
    "trainer.connectors.checkpoint_connector:call._call_callbacks_on_save_checkpoint",
    "trainer.connectors.checkpoint_connector:call._call_callbacks_on_load_checkpoint",
    f"{_COMBINED}._state_dicts",
    f"{_COMBINED}._load_state_dicts",
    f"{_FIT_LOOP}._should_reload_train_dl",
    *(f"{_VALIDATION_LOOP}.{name}" for name in ("_should_reload_val_dl", "_is_sequential", "num_dataloaders")),
    "loops.fit_loop:_set_sampler_epoch",
    *(f"{_RESULTS}:{name}" for name in ("_Metadata", "_Sync", "_ResultMetric")),
)
_STATE = {
    _FIT_LOOP: (
        *("_combined_loader", "_combined_loader_states_to_load", "_data_fetcher", "_data_source"),
        "_last_train_dl_reload_epoch",
    ),
    _EPOCH_LOOP: ("_batches_that_stepped", "_restarting", "_results", "max_steps", "val_loop"),
    _VALIDATION_LOOP: ("_has_run", "_last_val_dl_reload_epoch", "_seen_batches_per_dataloader"),
    _COMBINED: ("_flattened", "_iterator", "_mode"),
    "utilities.combined_loader:_MaxSizeCycle": ("iterators", "_idx", "_consumed"),
    "loops.fetchers:_PrefetchDataFetcher": ("batches", "prefetch_batches", "fetched", "done"),
    "trainer.trainer:Trainer": ("_signal_connector", "_logger_connector", "_checkpoint_connector"),
    "trainer.connectors.logger_connector.logger_connector:_LoggerConnector": (
        *("_callback_metrics", "_logged_metrics", "_progress_bar_metrics", "_first_loop_iter", "_current_fx"),
    ),
}


def wrap_training(
    package: str,
    *,
    start_children: Around,
    set_up: Around,
    restore: Around,
    make_optimizers: Around,
    restore_training: Around,
    restore_optimizers: Around,
    register_handlers: Around,
    run_fit: Around,
    build_loaders: Around,
    select_fetcher: Around,
    iterate: Around,
    start_epoch: Around,
    run_batch: Around,
    run_validation: Around,
    run_validation_batch: Around,
    end_validation_loader: Around,
    end_validation: Around,
    is_name_taken: Around,
    save_for_script: Around,
    save: Around,
) -> None:
    for path in _NAMES:
        lookup(package, path)
    for path, names in _STATE.items():
        check_state(package, path, names)
    wrap_all(
        package,
        "training",
        {
            START_CHILDREN: start_children,
            "trainer.call:_call_setup_hook": set_up,
            f"{_CHECKPOINTS}._restore_modules_and_callbacks": restore,
            "core.optimizer:_init_optimizers_and_lr_schedulers": make_optimizers,
            f"{_CHECKPOINTS}.restore_training_state": restore_training,
            f"{_CHECKPOINTS}.restore_optimizers_and_schedulers": restore_optimizers,
            "trainer.connectors.signal_connector:_SignalConnector.register_signal_handlers": register_handlers,
            f"{_FIT_LOOP}.run": run_fit,
            f"{_FIT_LOOP}.setup_data": build_loaders,
            f"{_VALIDATION_LOOP}.setup_data": build_loaders,
            "loops.fit_loop:_select_data_fetcher": select_fetcher,
            f"{_COMBINED}.__iter__": iterate,
            f"{_FIT_LOOP}.on_advance_start": start_epoch,
            f"{_EPOCH_LOOP}.advance": run_batch,
            f"{_VALIDATION_LOOP}.run": run_validation,
            f"{_VALIDATION_LOOP}._evaluation_step": run_validation_batch,
            f"{_VALIDATION_LOOP}._store_dataloader_outputs": end_validation_loader,
            f"{_VALIDATION_LOOP}.on_run_end": end_validation,
            f"{_MODEL_CHECKPOINT}.file_exists": is_name_taken,
            f"{_MODEL_CHECKPOINT}._save_checkpoint": save_for_script,
            "trainer.trainer:Trainer.save_checkpoint": save,
        },
    )
