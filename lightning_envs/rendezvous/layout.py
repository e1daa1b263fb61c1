"""Work out the nodes from what the ranks report at the rendezvous."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

from lightning_envs.core.errors import LaunchError
from lightning_envs.launchers.hostlist import compress_hosts, expand_hostlist
from lightning_envs.rendezvous.exchange import Post


class Report(NamedTuple):
    local_rank: int
    local_size: int | None
    node_rank: int | None
    node_name: str | None
    # The name by which this rank reached rank 0, and its own address on that route.
    via: str
    address: str
    remembered_run_id: str | None
    # Of the network. None if this rank does not gather.
    namespace: str | None


class Seat(NamedTuple):
    node_rank: int
    local_size: int


def read_reports(posts: list[Post]) -> list[Report]:
    try:
        return [Report(*post.data) for post in posts]
    except TypeError:
        raise LaunchError("The ranks run different releases of lightning_envs.\nInstall one on every host.") from None


def seats(posts: list[Post], reports: list[Report]) -> list[Seat]:
    nodes = enumerate(_nodes(posts, reports))
    seated = {rank: Seat(node_rank, len(ranks)) for node_rank, ranks in nodes for rank in ranks}
    return [seated[rank] for rank in range(len(posts))]


def neighbours(reports: list[Report], seats: list[Seat]) -> list[list[int]]:
    """For each rank, those that can gather with it, itself included."""
    parties: dict[Hashable, list[int]] = {}
    found = []
    for rank, (report, seat) in enumerate(zip(reports, seats, strict=True)):
        found.append(parties.setdefault(rank if report.namespace is None else (seat.node_rank, report.namespace), []))
        found[-1].append(rank)
    return found


def hosts_of_missing(posts: list[Post], hostlist: str | None) -> str:
    """Name the nodes with fewer reports than tasks, and the launcher's nodes with none."""
    reports = read_reports(posts)
    names = [report.node_name or post.host for post, report in zip(posts, reports, strict=True)]
    present = Counter(names)
    short = {name for name, report in zip(names, reports, strict=True) if present[name] < (report.local_size or 0)}
    return compress_hosts(short | (set(expand_hostlist(hostlist or "")) - set(present)))


def _nodes(posts: list[Post], reports: list[Report]) -> list[list[int]]:
    """Group the ranks by the first rule under which each node's local ranks count from 0."""
    repeats: Counter[tuple[str, int]] = Counter()

    def by_host(rank: int) -> Hashable:
        # Two agents on one host are two nodes.
        repeats[posts[rank].host, reports[rank].local_rank] += 1
        return posts[rank].host, repeats[posts[rank].host, reports[rank].local_rank]

    def by_block(rank: int) -> Hashable:
        # Containers on one node have their own host names.
        return rank - reports[rank].local_rank

    def group(rule: Callable[[int], Hashable]) -> list[list[int]]:
        nodes: dict[Hashable, list[int]] = {}
        for rank in range(len(posts)):
            nodes.setdefault(rule(rank), []).append(rank)
        return list(nodes.values())

    def is_whole(ranks: list[int]) -> bool:
        local_ranks = sorted(reports[rank].local_rank for rank in ranks)
        return local_ranks == list(range(len(ranks))) and all(
            reports[r].local_size in (None, len(ranks)) for r in ranks
        )

    if all(report.node_rank is not None for report in reports):
        nodes = sorted(group(lambda rank: reports[rank].node_rank), key=lambda ranks: reports[ranks[0]].node_rank or 0)
        if all(map(is_whole, nodes)):
            return nodes
    hosts = group(by_host)
    for nodes in (hosts, group(by_block)):
        if all(map(is_whole, nodes)):
            return nodes
    ranks = next(ranks for ranks in hosts if not is_whole(ranks))
    raise LaunchError(
        f"On {posts[ranks[0]].host}, the ranks {ranks} have the local ranks {[reports[r].local_rank for r in ranks]} "
        f"and the local sizes {[reports[r].local_size for r in ranks]}.\n"
        "On each node, count LOCAL_RANK from 0 and set LOCAL_WORLD_SIZE to the number of its processes."
    )
