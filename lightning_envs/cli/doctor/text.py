"""The report as people read it."""

import json
from datetime import timedelta
from typing import Any

from lightning_envs.launchers.hostlist import compress_hosts, compress_numbers
from lightning_envs.rendezvous.addresses import endpoint

_MOST_ROWS = 32


def render(report: dict[str, Any]) -> str:
    facts = [
        ["launcher", f"{report['platform'] or 'none'} ({report['reason']})"],
        ["job", _job(report["job"])],
        *_prospects(report["job"]),
        ["processes", f"{report['world_size']} on {report['num_nodes']} node{'s' * (report['num_nodes'] != 1)}"],
        ["address", f"{endpoint(report['address'], report['port'])} ({report['address_source']})"],
        ["versions", ", ".join(f"{name} {version}" for name, version in report["versions"].items())],
        ["variables", " ".join(f"{name}={value}" for name, value in report["variables"].items()) or "none"],
        ["all-reduce", f"correct, {report['all_reduce_ms']:.2f} ms with {report['backend']}"],
    ]
    arguments = ", ".join(f"{name}={json.dumps(value)}" for name, value in report["trainer"].items())
    parts = [
        _columns(facts),
        _columns([["rank", "host", "local rank", "CPUs", "GPU"], *_rows(report["ranks"])]),
        "\n".join(f"Warning: {warning}" for warning in report["warnings"]),
        f"This launch implies:\nTrainer({arguments})",
    ]
    return "\n\n".join(part for part in parts if part)


def _job(job: dict[str, Any] | None) -> str:
    if job is None:
        return "no scheduler"
    left = "no known end" if job["seconds_left"] is None else f"{timedelta(seconds=job['seconds_left'])} left"
    return f"{job['scheduler']} {job['name']}, attempt {job['attempt'] + 1}, {left}"


def _prospects(job: dict[str, Any] | None) -> list[list[str]]:
    words = {True: "yes", False: "no", None: "perhaps"}
    return (
        [[topic.replace("_", " "), f"{words[job[topic]]} ({why})"] for topic, why in job["reasons"].items()]
        if job
        else []
    )


def _rows(ranks: list[dict[str, Any]]) -> list[list[str]]:
    """One row for each rank; in a large job for each host; in a very large one for each kind of host."""
    groups = [[rank] for rank in ranks]
    if len(groups) > _MOST_ROWS:
        groups = _merge(groups, lambda group: group[0]["host"])
    if len(groups) > _MOST_ROWS:
        groups = _merge(groups, lambda group: tuple(_row(group)[2:]))
    return [_row(group) for group in groups]


def _merge(groups: list[list[dict[str, Any]]], key: Any) -> list[list[dict[str, Any]]]:
    merged: dict[object, list[dict[str, Any]]] = {}
    for group in groups:
        merged.setdefault(key(group), []).extend(group)
    return list(merged.values())


def _row(ranks: list[dict[str, Any]]) -> list[str]:
    gpus = list(dict.fromkeys(rank["gpu"] or "-" for rank in ranks))
    return [
        compress_numbers(rank["rank"] for rank in ranks),
        compress_hosts(rank["host"] for rank in ranks),
        compress_numbers(rank["local_rank"] for rank in ranks),
        compress_numbers(rank["cpus"] for rank in ranks),
        gpus[0] if len(gpus) == 1 else ", ".join(dict.fromkeys(gpu.partition(" ")[2] or gpu for gpu in gpus)),
    ]


def _columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
