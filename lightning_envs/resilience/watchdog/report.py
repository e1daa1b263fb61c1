"""The text of a stall report. It fits on a screen at any number of ranks."""

from typing import Any

from lightning_envs.core import durations
from lightning_envs.core.log import printable
from lightning_envs.launchers.hostlist import compress_hosts
from lightning_envs.rendezvous.exchange import name_ranks
from lightning_envs.resilience.watchdog import peers, stacks
from lightning_envs.resilience.watchdog.verdict import Answers, Verdict, grouped

_MOST_GROUPS = 8
_LONGEST_LIST = 60
_SILENCES = {
    peers.FROZEN: "no answer",
    peers.UNREACHABLE: "cannot be reached",
    peers.GONE: "left the loop, or died",
}


def text(verdict: Verdict, answers: Answers, hosts: dict[int, str], idle: float) -> str:
    cause = f"No rank is singled out: {verdict.reason}"
    if culprits := verdict.culprits:
        cause = f"{naming(culprits, hosts, capital=True)} {'each ' * (len(culprits) > 1)}{verdict.reason}"
    lines = [f"Stall: {cause}. No progress for {durations.in_words(idle)}."]
    others = grouped({rank: each for rank, each in answers.items() if rank not in culprits}, _place)
    groups = sorted(others.items(), key=lambda pair: len(pair[1]))
    for rank in culprits[:1] or [ranks[0] for _, ranks in groups[:2]]:
        answer = answers[rank]
        lines += _stack(f"Rank {rank}", answer.get("stack"))
        lines += _stack(f"Its worker {answer.get('worker')}", answer.get("worker_stack"))
    if groups:
        lines.append("The other ranks:" if culprits else "The ranks:")
    # The smallest groups are the suspects, and the largest shows what is normal.
    shown = groups if len(groups) <= _MOST_GROUPS else [*groups[: _MOST_GROUPS - 1], groups[-1]]
    lines += [f"  {naming(ranks, hosts)}: {place}" for place, ranks in shown]
    if hidden := groups[len(shown) - 1 : -1]:
        lines.append(f"  and {sum(len(ranks) for _, ranks in hidden)} ranks in {len(hidden)} other places")
    return "\n".join(printable(line)[:300] for line in lines)


def naming(ranks: list[int], hosts: dict[int, str], *, capital: bool = False) -> str:
    numbers, names = name_ranks(ranks), compress_hosts(hosts[rank] for rank in ranks)
    if len(numbers) > _LONGEST_LIST:
        numbers = f"{_cut(numbers)} ({len(ranks)} in all)"
    return f"{numbers.capitalize() if capital else numbers} on {_cut(names)}"


def _cut(items: str) -> str:
    return items if len(items) <= _LONGEST_LIST else f"{items[:_LONGEST_LIST].rpartition(',')[0]},..."


def _place(answer: dict[str, Any]) -> str:
    if "silent" in answer:
        return _SILENCES[answer["silent"]]
    stack = answer["stack"]
    file, line, function = next((each for each in reversed(stack) if stacks.is_scripts(each[0])), stack[-1])
    doing = "waiting for a DataLoader worker" if "worker" in answer else "in no collective"
    doing = f"waiting in {answer['waits']}" if answer["waits"] else doing
    return f"{doing}, at {file.rpartition('/')[2]}:{line} in {function}"


def _stack(whose: str, stack: stacks.Stack | None) -> list[str]:
    frames = [f'  File "{file}", line {line}, in {function}' for file, line, function in stack or ()]
    return [f"{whose} is at (most recent call last):", *frames] if frames else []
