"""Read the attempts in a folder's history, and tell how each has ended."""

import socket
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_envs.core import files, plugins
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.processes import Process
from lightning_envs.runs import history, notes
from lightning_envs.schedulers.detection import Schedulers

Record = dict[str, Any]

_NUMBER: Any = int | float
_STEP: Any = int | None
_TIME: Any = int | float | None
_TEXT: Any = str | None
_ATTEMPT = {
    **{"run": str, "scheduler": _TEXT, "job": _TEXT, "attempt": _STEP, "hosts": str, "ranks": int, "process": list},
    **{"submitted": _TIME, "job_started": _TIME, "started": _NUMBER, "noted": _NUMBER, "seen": _NUMBER},
    **{"fits": list, "earlier_fits": _NUMBER, "checkpoints": list, "end": _TEXT, "is_final": bool},
}
_FIT = {"number": int, **dict.fromkeys(("from_step", "to_step", "saved_step"), _STEP)}
_FIT |= dict.fromkeys(("began", "ended", "saving"), _NUMBER)
_STALL = {"began": _NUMBER, "reported": _NUMBER, "cleared": _TIME, "ranks": list, "hosts": list, "reason": str}
_LARGEST_FILE = 2**20
_LARGEST_NUMBER = 2**63
# Hosts' clocks differ, and a network file system shows a new file late.
_SECONDS_TO_VANISH = 4 * history.LONGEST_PAUSE


def attempts_in(folder: Path, complain: Callable[[str], None]) -> list[Record]:
    """The oldest first, each with its `stalls`, an `end`, and whether its job `is_queued`."""
    attempts, stalls = {}, defaultdict(list)
    for path in sorted((folder / notes.FOLDER / history.FOLDER).glob("[!.]*.json")):
        name, is_stall, token = path.stem.rpartition(history.STALL)
        try:
            if is_stall and "." not in token:
                stalls[name].append(_read(path, _STALL))
            else:
                attempts[path.stem] = _read(path, _ATTEMPT)
        except (OSError, LaunchError) as error:
            complain(str(error).replace("\n", " "))
    records = sorted(
        ({**each, "stalls": stalls[name]} for name, each in attempts.items()), key=lambda each: each["noted"]
    )
    jobs, latest = _live_jobs(records), {each["job"]: each["attempt"] for each in records}
    for record in records:
        live = jobs.get(record["scheduler"])
        may_run = live is None or (live.get(record["job"]) and record["attempt"] == latest[record["job"]])
        record["end"] = _end(record, bool(may_run))
        record["is_queued"] = live is not None and live.get(record["job"]) is False
    return records


def _read(path: Path, fields: dict[str, Any]) -> Record:
    with path.open("rb") as file:
        record = files.parse_record(file.read(_LARGEST_FILE), path, history.FORMAT, fields)
    is_whole = len(record.get("process", "pid")) == 3 and all(
        isinstance(fit, dict) and all(name in fit and isinstance(fit[name], kind) for name, kind in _FIT.items())
        for fit in record.get("fits", ())
    )
    numbers = (
        each for part in (record, *record.get("fits", ())) for each in part.values() if isinstance(each, _NUMBER)
    )
    are_paths = all(isinstance(each, str) for each in record.get("checkpoints", ()))
    if not (is_whole and are_paths and all(abs(number) < _LARGEST_NUMBER for number in numbers)):
        raise LaunchError(f"{path} is damaged.")
    return {**record, "end": None} if record.get("end") == "finished" and not record["is_final"] else record


def _live_jobs(records: list[Record]) -> dict[str | None, dict[str, bool]]:
    """By scheduler, for those that can be asked here. One question serves all runs."""
    found = {}
    for scheduler in Schedulers(plugins.Plugins()).all():
        names = {each["job"] for each in records if each["scheduler"] == scheduler.name and each["end"] != "finished"}
        if scheduler._can_be_asked():
            found[scheduler.name] = scheduler.live_jobs(sorted(filter(None, names)))
    return found


def _end(record: Record, may_run: bool) -> str:
    stalls = [each for each in record["stalls"] if each["cleared"] is None]
    if record["end"] != "finished" and any(each.get("ended_the_job") for each in stalls):
        return "stalled"
    if record["end"] is not None:
        return "stalled" if stalls and record["end"] in ("error", "terminated") else str(record["end"])
    host, pid, started = record["process"]
    if host == socket.gethostname() and isinstance(pid, int) and started and record["scheduler"] is None:
        is_running = Process(pid).started == started
    else:
        # A stopped rank 0 writes nothing.
        is_fresh = time.time() - record["seen"] < _SECONDS_TO_VANISH
        is_running = may_run and (is_fresh or (bool(stalls) and record["scheduler"] is not None))
    return "running" if is_running else "stalled" if stalls else "vanished"
