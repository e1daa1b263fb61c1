"""One save of a fit, by all ranks together."""

import pickle
import secrets
from typing import Any

from lightning_envs.core.log import log
from lightning_envs.integration.compat import approximate, checkpoints, loggers
from lightning_envs.integration.resume.recording import Recording
from lightning_envs.resilience.checkpoints import FINISHED, CheckpointDirectory
from lightning_envs.resilience.guard import Guard


class SaveFailed(Exception):
    """Raised on all ranks. The save before is still whole."""


def save(
    trainer: Any, guard: Guard, recording: Recording, directory: CheckpointDirectory, fields: dict[str, Any]
) -> str:
    """Return the checkpoint's path. `fields` go into its record, and include the stage."""
    name = guard.by_rank_zero("the save", None, lambda _: f"step-{trainer.global_step}-{secrets.token_hex(4)}")
    state, failure = recording.state(is_finished=fields["stage"] == FINISHED), None
    for write in (
        lambda: _write_own_state(trainer, directory, name, state, fields["stage"]),
        lambda: checkpoints.save(trainer, directory.checkpoint_path(name)),
        lambda: [logger.save() for logger in trainer.loggers],
    ):
        # The later ones hold collectives, so this rank must not leave them out.
        try:
            write()
        except (OSError, RuntimeError) as error:
            failure = failure or f"rank {trainer.global_rank}: {error}"

    def commit(failures: list[str | None]) -> str | None:
        try:
            if (first := next(filter(None, failures), None)) is None:
                _commit(trainer, directory, name, fields)
                return None
        except OSError as error:
            first = str(error)
        directory.discard(name)
        return first

    if (failure := guard.by_rank_zero("the commit of the save", failure, commit)) is not None:
        raise SaveFailed(f"Step {trainer.global_step} could not be saved in {directory.folder} ({failure})")
    return directory.checkpoint_path(name)


def _write_own_state(
    trainer: Any, directory: CheckpointDirectory, name: str, state: dict[str, Any], stage: str
) -> None:
    if state["data"] is None and stage != FINISHED and (data := approximate.data_state(trainer)) is not None:
        directory.save_part(name, f"data-{trainer.global_rank}", data)
    try:
        directory.save_part(name, f"rank-{trainer.global_rank}", state)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        log.warning("The resume will not be exact, since a batch or a loader's state cannot be saved: %s", error)


def _commit(trainer: Any, directory: CheckpointDirectory, name: str, fields: dict[str, Any]) -> None:
    if any(tables := loggers.tables(trainer)):
        directory.save_part(name, "tables", tables)
    place = {"save": name, "global_step": trainer.global_step, "world_size": trainer.world_size, "retired": False}
    directory.commit(
        {**place, "loggers": loggers.identities(trainer), "loop": approximate.loop_state(trainer), **fields}
    )
