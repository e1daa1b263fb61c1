"""Have a restarted fit's loggers go on where they were."""

import contextlib
import csv
import io
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from lightning_envs.core.log import log
from lightning_envs.integration.compat import wandb_runs
from lightning_envs.integration.compat.patching import inherits, shadowing

_KINDS = ("CSVLogger", "TensorBoardLogger", "MLFlowLogger", "WandbLogger")


def identities(trainer: Any) -> list[dict[str, Any]]:
    """Where each logger writes, as JSON. For rank 0."""
    return [
        {"kind": kind, "version": logger.version, "folder": _folder(logger, kind)} if kind else {"kind": None}
        for logger, kind in _with_kinds(trainer.loggers)
    ]


def tables(trainer: Any) -> list[bytes | None]:
    """The content of each CSVLogger's file, which the logger deletes when it is next used. For rank 0."""
    return [_table(logger) if kind == "CSVLogger" else None for logger, kind in _with_kinds(trainer.loggers)]


def go_on(
    trainer: Any, saved: list[dict[str, Any]], saved_tables: list[bytes | None], *, keeps_later_rows: bool
) -> list[Any]:
    """Call this before the loggers are first used. Return those that must not be told the hyperparameters again.

    Rows that were logged after the save are dropped if their steps will be trained again.
    """
    log_dir, final = getattr(trainer.loggers[0], "log_dir", None) if trainer.loggers else None, []
    for number, ((logger, kind), earlier) in enumerate(zip(_with_kinds(trainer.loggers), saved, strict=False)):
        if kind is None or kind != earlier["kind"] or earlier["version"] is None:
            continue
        if kind == "MLFlowLogger":
            final += [logger] * (trainer.is_global_zero and _go_on_in_mlflow(logger, earlier["version"]))
        elif kind == "WandbLogger":
            if trainer.is_global_zero:
                wandb_runs.go_on(logger, earlier["version"])
        else:
            _go_on_in_folder(logger, kind, earlier)
        if kind == "CSVLogger" and trainer.is_global_zero:
            is_same_file = (logger.version, _folder(logger, kind)) == (earlier["version"], earlier["folder"])
            _keep_rows(logger, (is_same_file and keeps_later_rows and _table(logger)) or saved_tables[number])
    if log_dir is not None and getattr(trainer.profiler, "dirpath", None) == log_dir:
        trainer.profiler.dirpath = trainer.loggers[0].log_dir
    return final


@contextlib.contextmanager
def muted(loggers: list[Any], method: str = "log_metrics") -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for logger in loggers:
            stack.enter_context(shadowing(logger, method, _ignore))
        yield


def _ignore(*args: object, **kwargs: object) -> None:
    pass


def _with_kinds(loggers: list[Any]) -> list[tuple[Any, str | None]]:
    return [(logger, next((kind for kind in _KINDS if inherits(type(logger), kind)), None)) for logger in loggers]


def _folder(logger: Any, kind: str) -> str | None:
    if kind not in _KINDS[:2]:
        return None
    folder: str = os.path.join(logger.save_dir, logger.name)
    return folder if "://" in folder else os.path.abspath(folder)


def _go_on_in_folder(logger: Any, kind: str, earlier: dict[str, Any]) -> None:
    """A version that is text was named by the script. A number is the next free one, or the job's."""
    is_numbered = isinstance(earlier["version"], int) and isinstance(logger.version, int)
    if is_numbered and logger.version != earlier["version"] and _folder(logger, kind) == earlier["folder"]:
        used, logger._version, logger._experiment = logger._experiment, earlier["version"], None
        getattr(used, "close", _ignore)()
        if hparams := getattr(used, "hparams", None):
            vars(logger)["_lightning_envs_hparams"] = hparams


def _table(logger: Any) -> bytes | None:
    with contextlib.suppress(FileNotFoundError):
        return bytes(logger._fs.cat_file(os.path.join(logger.log_dir, "metrics.csv")))
    return None


def _keep_rows(logger: Any, table: bytes | None) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Experiment logs directory")
        writer = logger.experiment
    writer.hparams.update(vars(logger).pop("_lightning_envs_hparams", {}))
    # A kill may have cut the last line short.
    if table := (table or b"")[: (table or b"").rfind(b"\n") + 1]:
        logger._fs.pipe_file(writer.metrics_file_path, table)
        writer.metrics_keys = next(csv.reader(io.StringIO(table.decode(errors="replace"))))


def _go_on_in_mlflow(logger: Any, run: str) -> bool:
    """Tell whether it goes on. MLflow then refuses a parameter whose value has changed, such as a timestamp."""
    if logger._run_id == run:
        return True
    try:
        if logger._run_id is not None and not _has_just_made_its_run(logger):
            return False
        logger._mlflow_client.update_run(run, status="RUNNING")
        if logger._run_id is not None:
            logger._mlflow_client.set_terminated(logger._run_id, "KILLED")
    except Exception as error:
        log.warning("MLflow's run %s cannot be continued, so a new one begins: %s", run, error)
        return False
    logger._run_id = run
    return True


def _has_just_made_its_run(logger: Any) -> bool:
    """The script used the logger before the fit, as opposed to naming a run."""
    active, run = sys.modules["mlflow"].active_run(), logger._mlflow_client.get_run(logger._run_id)
    is_scripts = not logger._initialized or (active is not None and active.info.run_id == logger._run_id)
    return not is_scripts and not run.data.metrics and "mlflow.source.name" in run.data.tags
