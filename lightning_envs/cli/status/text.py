"""The summary as text for a terminal."""

import itertools
from typing import Any

from lightning_envs.cli.status.summary import PARTS
from lightning_envs.core import durations
from lightning_envs.core.log import printable
from lightning_envs.rendezvous.exchange import name_ranks

_WIDTH = 60
_MARKS = dict(zip(PARTS, ".-#xs!o", strict=True))


def render(summary: dict[str, Any]) -> str:
    lines = [line for run in summary["runs"] for line in (*_run(run), "")]
    if summary["exclude"]:
        lines.append(f"More than one stall had its culprit on these hosts. For Slurm: --exclude={summary['exclude']}")
    return "\n".join(map(printable, lines)).strip()


def _run(run: dict[str, Any]) -> list[str]:
    step = "" if run["step"] is None else f" at step {run['step']}"
    lines = [f"{run['id']}: {run['state']}{step}, goodput {run['goodput']:.0%}"]
    lines += [f"  checkpoint {run['checkpoint']}"] * bool(run["checkpoint"])
    for attempt in run["attempts"]:
        steps = "" if attempt["to_step"] is None else f"steps {attempt['from_step']}-{attempt['to_step']}"
        parts = (attempt["job"] and f"job {attempt['job']}", attempt["hosts"], steps, attempt["end"])
        lines.append(f"  {'  '.join(filter(None, parts))}")
        lines += [f"    stall: {_stall(stall)}" for stall in attempt["stalls"]]
    seconds = run["seconds"]
    legend = (
        f"{_MARKS[part]} {part.replace('_', '-')} {durations.in_words(seconds[part])}"
        for part in PARTS
        if seconds[part] >= 0.5
    )
    return [*lines, f"  [{_bar(seconds)}]", f"  {'  '.join(legend)}"]


def _stall(stall: dict[str, Any]) -> str:
    ranks = [rank for rank in stall["ranks"] if isinstance(rank, int)]
    culprit = f"{name_ranks(ranks)} on {','.join(map(str, stall['hosts'][:4]))} " if ranks else ""
    return f"{culprit}{stall['reason']}{' (cleared)' * (stall['cleared'] is not None)}"


def _bar(seconds: dict[str, float]) -> str:
    total = sum(seconds.values()) or 1
    edges = [round(_WIDTH * each / total) for each in itertools.accumulate(seconds.values(), initial=0)]
    return "".join(
        _MARKS[part] * (end - start) for part, (start, end) in zip(PARTS, itertools.pairwise(edges), strict=True)
    )
