"""From attempts to runs, and to where their time went."""

import os
import time
from collections import Counter, defaultdict
from typing import Any

from lightning_envs.cli.status.reading import Record
from lightning_envs.core import variables
from lightning_envs.launchers.hostlist import compress_hosts

PARTS = ("queue", "start_up", "kept", "lost", "saving", "stalls", "other")
_WITH_A_SAVE = ("running", "finished", "warned", "terminated")


def summarise(records: list[Record]) -> dict[str, Any]:
    runs, seen = defaultdict(list), set()
    for record in records:
        # Of several launches in one job, the first is charged with the queue and the job's start.
        job = record["scheduler"], record["job"], record["job_started"]
        runs[record["run"]].append({**record, "is_first": record["job_started"] is not None and job not in seen})
        seen.add(job)
    culprits = Counter(
        str(stall["hosts"][0]) for each in records for stall in _stalls(each) if len(stall["hosts"]) == 1
    )
    hosts = [host for host, count in culprits.items() if count > 1 and variables.is_host(host)]
    return {"runs": [_run(name, attempts) for name, attempts in runs.items()], "exclude": compress_hosts(hosts) or None}


def _run(name: str, records: list[Record]) -> dict[str, Any]:
    attempts = [_attempt(record, records[number + 1 :]) for number, record in enumerate(records)]
    seconds = {part: round(sum(each["seconds"][part] for each in attempts), 3) for part in PARTS}
    allocated, last = sum(seconds.values()) - seconds["queue"], records[-1]
    paths: list[str] = next((each["checkpoints"] for each in reversed(records) if each["checkpoints"]), [])
    return {
        "id": name,
        "state": "queued" if last["is_queued"] else last["end"],
        "step": next((each["to_step"] for each in reversed(attempts) if each["to_step"] is not None), None),
        "checkpoint": next((path for path in paths if "://" in path or os.path.exists(path)), None),
        "goodput": round(min(1.0, seconds["kept"] / allocated), 3) if allocated > 0 else 0.0,
        "seconds": seconds,
        "attempts": attempts,
    }


def _attempt(record: Record, later: list[Record]) -> dict[str, Any]:
    fits, stalls = record["fits"], _stalls(record)
    start = min(record["job_started"], record["started"]) if record["is_first"] else record["started"]
    end = time.time() if record["end"] == "running" else max([record["seen"], *(each["reported"] for each in stalls)])
    spans = [(each["began"], each["cleared"] or end) for each in stalls]

    def unstalled(begins: float, ends: float) -> float:
        return max(0.0, ends - begins - sum(max(0.0, min(ends, last) - max(begins, first)) for first, last in spans))

    seconds = dict.fromkeys(PARTS, 0.0)
    seconds["queue"] = max(0.0, start - (record["submitted"] or start)) if record["is_first"] else 0.0
    seconds["stalls"] = sum(max(0.0, last - first) for first, last in spans)
    seconds["kept"] = record["earlier_fits"]
    seconds["start_up"] = max(0.0, unstalled(start, fits[0]["began"] if fits else end) - record["earlier_fits"])
    for fit in fits:
        total = unstalled(fit["began"], fit["ended"])
        saving, share = min(fit["saving"], total), _share_kept(fit, record, later)
        seconds["saving"] += saving
        seconds["kept"] += (total - saving) * share
        seconds["lost"] += (total - saving) * (1 - share)
    seconds["other"] = max(0.0, end - start - sum(seconds.values()) + seconds["queue"])
    return {
        **{key: record[key] for key in ("job", "hosts", "ranks")},
        **{key: fits[-1][key] if fits else None for key in ("from_step", "to_step")},
        "end": record["end"],
        "started": start,
        "seconds": {part: round(value, 3) for part, value in seconds.items()},
        "stalls": [{key: each[key] for key in ("ranks", "hosts", "reason", "began", "cleared")} for each in stalls],
    }


def _stalls(record: Record) -> list[Record]:
    """Both sides of a cut network may have noted the same one. The verdict that names a host counts."""
    distinct: list[Record] = []
    for stall in sorted(record["stalls"], key=lambda each: each["reported"]):
        if not distinct or stall["began"] > distinct[-1]["reported"]:
            distinct.append(stall)
        elif not distinct[-1]["hosts"]:
            distinct[-1] = stall
    return distinct


def _share_kept(fit: Record, record: Record, later: list[Record]) -> float:
    """Training is kept up to the step from which it was taken up again, or could be."""
    is_over = fit is not record["fits"][-1] or record["end"] in ("running", "finished")
    if fit["from_step"] is None or fit["to_step"] is None:
        return float(is_over or record["end"] in _WITH_A_SAVE)
    again = [each["from_step"] for attempt in later for each in attempt["fits"] if each["number"] == fit["number"]]
    until = min(
        (step for step in again if step is not None), default=fit["to_step"] if is_over else fit["saved_step"] or 0
    )
    if fit["to_step"] <= fit["from_step"]:
        return float(until >= fit["from_step"] and is_over)
    return float(min(1, max(0, (until - fit["from_step"]) / (fit["to_step"] - fit["from_step"]))))
