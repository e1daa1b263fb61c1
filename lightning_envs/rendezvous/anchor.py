"""The file anchor: a value that local rank 0 leaves for the other workers of its torchrun agent."""

import json
import os
import time
from pathlib import Path
from typing import Any

from lightning_envs.core import files, values
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.errors import LaunchError, LaunchTimeout
from lightning_envs.core.processes import Process
from lightning_envs.launchers import agent

_FORMAT = 1


def write(name: str, value: object) -> None:
    writer = Process(os.getpid())
    record = {
        "format": _FORMAT,
        "value": json.loads(values.encode(name, value)),
        "pid": writer.pid,
        "started": float(writer.started),
        "written": _seconds_since_boot(),
    }
    path, _ = _locate(name)
    try:
        files.write_atomically(path, json.dumps(record))
    except OSError as error:
        raise LaunchError(f"Cannot write the anchor {path}: {error}\nGive torchrun another --log-dir.") from error


def read(name: str, deadline: Deadline) -> Any:
    path, may_be_stale = _locate(name)
    while True:
        try:
            fields = {"value": object, "pid": int, "started": float, "written": float}
            record = files.parse_record(path.read_bytes(), path, _FORMAT, fields)
            if not may_be_stale or _is_from_this_attempt(record):
                return record["value"]
        except FileNotFoundError:
            pass
        except OSError as error:
            raise LaunchError(f"Cannot read the anchor {path}: {error}") from error
        if deadline.passed:
            raise LaunchTimeout(
                f"Local rank 0 did not create the anchor {name!r} within {deadline.seconds:g} s ({path}).\n"
                "Call create_anchor on local rank 0, or raise the timeout."
            )
        deadline.pause(0.005)


def _locate(name: str) -> tuple[Path, bool]:
    """Return the anchor's path, and whether an earlier attempt may have left a file there."""
    file_name = f"anchor-{files.digest(values.check_name(name))}"
    if (folder := agent.attempt_folder()) is not None:
        return folder / f"{file_name}.json", False
    return (
        agent.lasting_folder() / f"{file_name}-{files.digest(os.environ.get('TORCHELASTIC_RESTART_COUNT'))}.json",
        True,
    )


def _is_from_this_attempt(record: dict[str, Any]) -> bool:
    """The restart count can repeat, but the agent ends all workers before it starts new ones."""
    worker, _ = agent.worker_and_agent()
    return bool(record["written"] >= worker.started or Process(record["pid"]).started == record["started"])


def _seconds_since_boot() -> float:
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
