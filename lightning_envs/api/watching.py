"""Start and end the watchdog and the run's history, for a Trainer or for a loop that calls `should_stop`."""

import atexit
import contextlib
import os
import socket
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_envs.api import guarding
from lightning_envs.core import settings
from lightning_envs.core.deadline import Deadline
from lightning_envs.core.job import Job
from lightning_envs.core.log import log
from lightning_envs.core.processes import Process
from lightning_envs.launchers.hostlist import compress_hosts
from lightning_envs.rendezvous import addresses
from lightning_envs.rendezvous.exchange import Post
from lightning_envs.rendezvous.rendezvous import Rendezvous
from lightning_envs.resilience import torch_internals
from lightning_envs.resilience.watchdog import stacks
from lightning_envs.resilience.watchdog.ending import Policy
from lightning_envs.resilience.watchdog.judge import Court
from lightning_envs.resilience.watchdog.peers import Listener, Peer
from lightning_envs.resilience.watchdog.pulse import Pulse
from lightning_envs.resilience.watchdog.watch import Watch
from lightning_envs.runs import history, notes, progress
from lightning_envs.session import session

_JUDGES = 3
_FAULT = "The watchdog has failed, and training goes on without it: %s"


def begin(
    rendezvous: Rendezvous | None, run_id: str | None, is_watched: Callable[[], bool], *, is_the_job: bool = True
) -> None:
    """All ranks call this, and rank 0's settings count. With a `run_id`, the attempt goes into the history."""
    limit, action = settings.stall(), settings.on_stall()
    session().pulse = pulse = Pulse(is_watched)
    listener = own = None
    try:
        stack_file = _stack_file(rendezvous) if limit else None
        listener = Listener(dumps=stack_file is not None) if rendezvous else None
        own = _describe(rendezvous, listener, stack_file)
    except OSError as error:
        log.warning(_FAULT, error)

    def convene(posts: list[Post]) -> list[Any]:
        _note_attempt(run_id, [post.data[1] if post.data else post.host for post in posts])
        if limit is None or not all(post.data for post in posts):
            return [None] * len(posts)
        everyone, attempt = [post.data for post in posts], session().attempt
        judges = _choose_judges([Peer(*each) for each in everyone])
        objection = _objection(is_the_job) if action == "restart" else None
        terms = [limit, judges, attempt and str(attempt.path), action, objection]
        bench = [everyone[rank] for rank in judges]
        return [[*terms, everyone if rank in judges else [*bench, each]] for rank, each in enumerate(everyone)]

    if rendezvous is None:
        (terms,) = convene([Post(0, socket.gethostname(), own)])
    else:
        terms = rendezvous.ask("the start of the watchdog", own, convene, Deadline.start())
    if terms is None:
        if listener is not None:
            listener.close()
        return
    limit, judges, path, action, objection, known = terms
    peers = [Peer(*each) for each in known]
    if rendezvous is not None:
        # Those that reached the store through loopback are on its host.
        store = rendezvous.client.place.address
        peers = [peer._replace(address=store) if addresses.is_loopback(peer.address) else peer for peer in peers]
    policy = Policy(action, objection, session().scheduler(), session().job(), guarding.restarts() is not None)
    rank, key = (rendezvous.launch.rank, rendezvous.nonce) if rendezvous else (0, "")
    guarding.protect_workers()
    torch_internals.around_batches(_loading)
    session().watch = Watch(pulse, Court(limit, peers, judges, path), policy, rank, listener, key)


def end() -> None:
    watch, session().watch, session().pulse = session().watch, None, None
    if watch is not None:
        watch.close()


def note_end(how: str) -> None:
    if (attempt := session().attempt) is not None:
        attempt.end(how)


def saving() -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if (attempt := session().attempt) is None else attempt.saving()


def note_save(step: int, *paths: str) -> None:
    if (attempt := session().attempt) is not None:
        attempt.note_save(step, *paths)


def _loading(fetch: Callable[[Any], Any], iterator: Any) -> Any:
    """Any DataLoader's batch is progress: in a validation of the script's own too, or in a replay."""
    if (pulse := session().pulse) is None:
        return fetch(iterator)
    pulse.loading = iterator
    try:
        return fetch(iterator)
    finally:
        pulse.loading = None
        pulse.ticks += 1


def _describe(rendezvous: Rendezvous | None, listener: Listener | None, stack_file: str | None) -> Peer:
    launch = rendezvous.launch if rendezvous else session().launch()
    rank, host = launch.rank if rendezvous else 0, launch.node_name or socket.gethostname()
    address = rendezvous.client.place.own_address if rendezvous else ""
    port, dump_port = (listener.port, listener.dump_port) if listener else (0, 0)
    return Peer(rank, host, address, port, dump_port, os.getpid(), Process(os.getpid()).started, stack_file)


def _choose_judges(peers: list[Peer]) -> list[int]:
    """On as many hosts as possible."""
    firsts = sorted({peer.host: peer.rank for peer in reversed(peers)}.values())
    return list(dict.fromkeys([*firsts, *range(len(peers))]))[:_JUDGES]


def _objection(is_the_job: bool) -> str | None:
    if not is_the_job:
        return "this Trainer runs apart from the launch's other ranks"
    if (job := session().job()) is None:
        return None
    if not settings.requeues():
        return f"{settings.REQUEUE} is off"
    return progress.why_no_restart(session().identity.notes(job))


def _folder() -> Path | None:
    return notes.folder_for(session().job() or Job("", 0))


def _note_attempt(run_id: str | None, hosts: list[str]) -> None:
    if session().attempt is None and run_id is not None and (folder := _folder()) is not None:
        job, scheduler = session().job(), session().scheduler()
        session().attempt = history.Attempt(folder, run_id, job, scheduler, compress_hosts(hosts), len(hosts))
    if (attempt := session().attempt) is not None:
        attempt.go_on()


def _stack_file(rendezvous: Rendezvous | None) -> str | None:
    """One for the process's life, since its workers keep it open. A judge on another host may have to read it."""
    signals = session().signals
    if session().first_time("the stack file"):
        with contextlib.suppress(OSError):
            if rendezvous is not None and (folder := _folder()) is not None:
                (folder := folder / "stacks" / rendezvous.run_id).mkdir(parents=True, exist_ok=True)
                (path := folder / str(rendezvous.launch.rank)).write_bytes(b"")
            else:
                path = Path(tempfile.mkdtemp(prefix="lightning-envs-"), "stack")
            atexit.register(_remove, path, os.getpid())
            signals.stack_file = str(path) if stacks.dump_on_request(str(path)) else None
    return signals.stack_file


def _remove(path: Path, pid: int) -> None:
    if os.getpid() == pid:
        with contextlib.suppress(OSError):
            path.unlink(missing_ok=True)
            path.parent.rmdir()
