"""Which run a job gets when the user names one: that run, unless another job or array task has it."""

from pathlib import Path
from typing import Any

from lightning_envs.core import files, program
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.job import Job
from lightning_envs.runs import notes
from lightning_envs.schedulers.base import Scheduler

Claim = dict[str, Any]


def claim(folder: Path, name: str, job: Job, scheduler: Scheduler) -> tuple[str, str | None]:
    """Return the run's id, and why it is not `name` if this call decided so. Any rank may call this, at any time."""
    own = {"job": job.name, "attempt": job.attempt, "array": job.array, "task": job.task}
    own["trial"] = files.digest(program.command_line(), program.seed())
    claims: list[Claim] = []
    while True:
        path = folder / f"named-{files.digest(name, job.cluster)}.{len(claims)}.json"
        if (found := notes.read(path, job=str, attempt=int, run=str, trial=str)) is not None:
            claims.append(found)
            continue
        earlier = [each for each in claims if each["job"] == job.name]
        if earlier and earlier[-1]["attempt"] == job.attempt:
            return earlier[-1]["run"], None
        run, reason = (
            (_again(earlier[-1], claims, scheduler), None)
            if earlier
            else _choose(name, job._label, own, claims, scheduler)
        )
        if files.create_atomically(path, notes.text_of(**own, run=run)):
            return run, reason


def _again(own: Claim, claims: list[Claim], scheduler: Scheduler) -> str:
    """The job is back after a requeue."""
    holder = next(each["job"] for each in reversed(claims) if each["run"] == own["run"])
    if holder != own["job"] and scheduler.live_jobs([holder]).get(holder):
        raise LaunchError(
            f"Job {holder} took over the run {own['run']} while this job waited, and is training it now.\n"
            "Let that job go on. To chain jobs, submit them with --dependency or --array=1-N%1."
        )
    return str(own["run"])


def _choose(name: str, label: str, own: Claim, claims: list[Claim], scheduler: Scheduler) -> tuple[str, str | None]:
    holders = {each["run"]: each for each in claims}
    if not holders:
        return name, None
    same_trial = [each["run"] for each in reversed(claims) if each["trial"] == own["trial"]]
    # An array that is submitted again, perhaps with more epochs.
    same_task = [each["run"] for each in reversed(claims) if own["array"] and each.get("task") == own["task"]]
    are_tasks = own["array"] and holders.get(name, {}).get("array")
    runs = list(dict.fromkeys([*sorted(same_trial, key=lambda run: run not in same_task), *same_task]))
    # Where no one can say that a task has ended, it keeps its run.
    if own["array"] and not scheduler._lists_jobs:
        runs = list(dict.fromkeys(same_task))
    runs += [name] * (not are_tasks and name not in runs)
    live = scheduler.live_jobs([holders[run]["job"] for run in runs if run in holders])
    reason = f"another array task has {name}{', with another command line or seed' * scheduler._lists_jobs}"
    for run in runs:
        holder = holders.get(run, own)
        # A waiting job with the same command is a link of the same chain.
        if not (live.get(holder["job"]) or (holder["job"] in live and holder["trial"] != own["trial"])):
            return run, None
        reason = f"job {holder['job']} has {run}, and has not ended"
    return f"{name[: 99 - len(label)]}-{label}", reason
