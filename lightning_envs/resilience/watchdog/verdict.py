"""From what the ranks have told, or have failed to tell, to the culprit of a stall."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from lightning_envs.resilience.watchdog.peers import FROZEN, GONE, UNREACHABLE

# By rank.
Answers = dict[int, dict[str, Any]]


@dataclass(frozen=True)
class Verdict:
    # Empty where the evidence singles out no rank.
    culprits: list[int]
    # Completes "rank 3 on gpu09 ...", or stands alone.
    reason: str


def judge(answers: Answers, hosts: dict[int, str], own_rank: int) -> Verdict:
    silent = grouped(answers, lambda answer: answer.get("silent"))
    live = {rank: answer for rank, answer in answers.items() if "silent" not in answer}
    if UNREACHABLE in silent:
        return _of_network(silent[UNREACHABLE], hosts, own_rank)
    if frozen := silent.get(FROZEN):
        if all(answers[rank].get("stack", True) for rank in frozen) and answers[frozen[0]].get("stack"):
            return Verdict(frozen, "is in a call that holds the GIL: it does not answer, but its process runs")
        return Verdict(frozen, "is stopped or frozen: its host answers, but its process does not")
    if loading := [rank for rank, answer in live.items() if "worker" in answer]:
        if len(loading) < len(answers) or len(answers) == 1:
            return Verdict(loading, f"waits for its DataLoader worker {live[loading[0]]['worker']}, which is stuck")
        return Verdict([], "all ranks wait for their DataLoader workers")
    waits = grouped(live, lambda answer: answer["waits"])
    if stuck := waits.get(None):
        if len(live) == 1:
            return Verdict(stuck, "is stuck in its own work")
        if len(stuck) == 1 or 2 * len(stuck) <= len(live):
            return Verdict(stuck, "is stuck in its own work, while the others wait for it")
        return Verdict([], f"{len(stuck)} of {len(answers)} ranks are in no collective")
    gone = silent.get(GONE, [])
    if gone and len(gone) == len(live):
        return Verdict([], "half of the ranks have left the loop or have died, and the others wait for them")
    if gone and len(gone) < len(live):
        return Verdict(gone, "has left the loop, or has died, while the others wait for it")
    if gone:
        return Verdict(list(live), f"waits in {live[min(live)]['waits']}, but the others have left the loop")
    places = waits if len(waits) > 1 else grouped(live, lambda answer: str(answer["stack"]))
    *few, most = sorted(places.values(), key=len)
    if few and 2 * len(most) > len(live):
        odd = sorted(rank for ranks in few for rank in ranks)
        return Verdict(odd, f"has called a collective that the others have not: {live[odd[0]]['waits']}")
    return Verdict([], "the ranks are in different collectives" if few else "all ranks wait in the same collective")


def grouped(answers: Answers, key: Callable[[dict[str, Any]], Hashable]) -> dict[Hashable, list[int]]:
    groups = defaultdict(list)
    for rank, answer in sorted(answers.items()):
        groups[key(answer)].append(rank)
    return dict(groups)


def _of_network(unreachable: list[int], hosts: dict[int, str], own_rank: int) -> Verdict:
    own, lost = hosts[own_rank], {hosts[rank] for rank in unreachable}
    if lost | {own} != set(hosts.values()):
        return Verdict(unreachable, "is cut off from the network, or its host is down")
    if len(lost) == 1:
        return Verdict(
            [], f"{own} and {lost.pop()} cannot reach each other, so one of them is cut off from the network"
        )
    here = [rank for rank, host in hosts.items() if host == own]
    return Verdict(here, "is cut off from the network: its host reaches none of the others")
