"""Choose the run id. Rank 0 does, once; the rendezvous tells the others."""

import contextlib
import functools
import os
import re
import secrets
import time
from pathlib import Path

from lightning_envs.core import files, processes, variables
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.log import log
from lightning_envs.launchers import agent, detection, lightning, slurm, torchelastic
from lightning_envs.runs import launch_index

_SAFE = re.compile(r"\w[\w.+=@-]{0,99}", re.ASCII)


def is_valid(run_id: object) -> bool:
    return isinstance(run_id, str) and bool(_SAFE.fullmatch(run_id))


def override() -> str | None:
    value = variables.text(os.environ, "LIGHTNING_ENVS_RUN_ID")
    if value is not None and not is_valid(value):
        allowed = "at most 100 letters, digits and _.+=@- characters, starting with a letter or digit"
        raise variables.invalid(os.environ, "LIGHTNING_ENVS_RUN_ID", allowed)
    if value is None or (rank := _ignored_rank()) is None:
        return value
    return f"{value[:88]}-{rank}"


def choose(remembered: str | None = None) -> str:
    """`remembered` is the id that some node kept from before torchrun's restart."""
    return override() or remembered or _own(os.getpid())


def of_lone_process() -> str:
    run_id = choose(recall())
    keep(run_id)
    return run_id


def recall() -> str | None:
    with contextlib.suppress(OSError, ValueError):
        if (path := _memory()) is not None and is_valid(run_id := path.read_text()):
            return run_id
    return None


def keep(run_id: str) -> None:
    """Leave the id for the workers that torchrun starts after a failure."""
    try:
        if (path := _memory()) is not None:
            files.write_atomically(path, run_id)
    except OSError as error:
        log.warning("The run id will change if torchrun restarts its workers: %s", error)


def _memory() -> Path | None:
    if not torchelastic.is_worker(os.environ):
        return None
    return agent.lasting_folder() / f"run-id-{files.digest(processes.command_line(), _ignored_rank())}"


def _ignored_rank() -> int | None:
    """Independent processes are told apart by the rank that they ignore."""
    if detection.mode() != "independent":
        return None
    with contextlib.suppress(LaunchError):
        ignored = detection.detect({**os.environ, "LIGHTNING_ENVS": "auto", lightning.PARENT: ""})
        if ignored.world_size > 1 and not ignored.left_to_lightning:
            return ignored.rank
    return None


@functools.cache
def _own(pid: int) -> str:
    """Cached by process: a forked child is not this run."""
    job = slurm.read_job(os.environ)
    if job is None or processes.is_worker_of_a_server():
        return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
    # Job ids repeat between clusters, and on one cluster after some years.
    place = [os.environ.get(name) for name in ("SLURM_CLUSTER_NAME", "SLURM_SUBMIT_DIR")]
    key = f"{job.name}-{files.digest(place, processes.command_line(), _ignored_rank(), length=8)}"
    number = launch_index.claim(key, job.restarts)
    if number is None:
        log.warning(
            "Neither the submission folder nor the home folder can be written, so this run gets a new id if it is "
            "requeued, and will not resume. Set LIGHTNING_ENVS_RUN_ID to keep one."
        )
        return f"{key}-{secrets.token_hex(4)}"
    return f"{key}-{number + 1}" if number else key
