"""Rank 0 is a process, and the other ranks are processes of up to 8 threads, released together.

The processes of those threads serve all rounds, and the first is not counted: after a fork each page is copied at its
first use, which would cost more than the work. Under `signal`, the clock starts once all have joined, and the last rank
tells the others to stop. Under `connect`, each rank also opens the connection that its process group would use.
"""

import gc
import multiprocessing
import os
import resource
import sys
import threading
import time
from pathlib import Path

from reporting import report
from torch.distributed import TCPStore

from lightning_envs import Launch, Launcher
from lightning_envs.core.deadline import Background, Deadline
from lightning_envs.rendezvous.rendezvous import Rendezvous
from lightning_envs.resilience.agreement import Agreement
from lightning_envs.schedulers.base import Scheduler

WORK, SIZE, ROUNDS = sys.argv[1], *map(int, sys.argv[2:])
RANKS_A_NODE = 8
SECONDS_TO_HEAR = 1


def meet(rank, port):
    node, local_rank = divmod(rank, RANKS_A_NODE)
    place = {"rank": rank, "world_size": SIZE, "local_rank": local_rank, "local_world_size": RANKS_A_NODE}
    launch = Launch(**place, node_rank=node, main_address="localhost", main_port=port)
    deadline = Deadline(300)
    rendezvous = Rendezvous(launch, Launcher(), Scheduler(), deadline)
    rendezvous.complete(None, lambda known: "bench", deadline)
    return rendezvous


def meet_and_connect(rank, port):
    rendezvous = meet(rank, port)
    return rendezvous, rendezvous.client.store


def join_bare(rank, port):
    return TCPStore("localhost", port, SIZE, is_master=rank == 0)


def after_the_signal(rank):
    """Tell whether this rank gets it, once the others are quiet."""
    with ready.get_lock():
        ready.value += 1
    if rank == SIZE - 1:
        while ready.value < SIZE:
            time.sleep(0.1)
        # For the last watchers to connect.
        time.sleep(2)
        signalled.value = time.monotonic()
    return rank == SIZE - 1


def hear(rank, port):
    heard = threading.Event()

    class Telling(Agreement):
        def _hold(self):
            self.heard_at = time.monotonic()
            # On a cluster, the reports would not take the processors from the ranks that are yet to hear.
            time.sleep(SECONDS_TO_HEAR * (rank < SIZE - RANKS_A_NODE))
            heard.set()
            return super()._hold()

    agreement = Telling(meet(rank, port), "bench")
    if after_the_signal(rank):
        Background(lambda: agreement.stops_at(1, asks=True))
    assert heard.wait(120)
    return agreement


def hear_bare(rank, port):
    store = join_bare(rank, port)
    if after_the_signal(rank):
        store.set("stop", "")
    store.wait(["stop"])
    return store


def end_of(joined):
    return getattr(joined, "heard_at", None) or time.monotonic()


def resident_kib():
    with open("/proc/self/statm") as status:
        return int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 1024


def open_sockets():
    return sum(path.is_socket() for path in Path("/proc/self/fd").iterdir())


def first_rank(join, port, pipe):
    sockets, memory, processor = open_sockets(), resident_kib(), time.process_time()
    held = join(0, port)
    joined, memory = end_of(held), resident_kib() - memory
    pipe.recv()
    pipe.send(
        {"joined": joined, "kib": memory, "cpu": time.process_time() - processor, "sockets": open_sockets() - sockets}
    )
    del held


def round_of_node(join, port, ranks, pipe):
    held, ends, released, over = [], [], threading.Event(), threading.Event()

    def rank(number):
        released.wait()
        held.append(joined := join(number, port))
        ends.append(end_of(joined))
        if len(ends) == len(ranks):
            over.set()

    for number in ranks:
        threading.Thread(target=rank, args=(number,), daemon=True).start()
    pipe.send("ready")
    pipe.recv()
    released.set()
    assert over.wait(300)
    pipe.send(max(ends))
    pipe.recv()


def node(ranks, pipe):
    while True:
        round_of_node(*pipe.recv(), ranks, pipe)


def start(work, *arguments):
    ours, theirs = context.Pipe()
    (process := context.Process(target=work, args=(*arguments, theirs), daemon=True)).start()
    theirs.close()
    return process, ours


def tell(message):
    for _, pipe in nodes:
        pipe.send(message)


def answers():
    return [pipe.recv() for _, pipe in nodes]


def measure(join, port):
    ready.value, signalled.value = 0, 0
    tell((join, port))
    answers()
    first, pipe = start(first_rank, join, port)
    # Rank 0 is listening by then, so that the baseline never backs off.
    time.sleep(0.2)
    begin = time.monotonic()
    tell("go")
    end = max(answers())
    if signalled.value:
        # The ranks go on to agree on a boundary, and need rank 0 for that.
        time.sleep(1 + SIZE / 1000)
    pipe.send("over")
    of_first = pipe.recv()
    tell("over")
    first.join(60)
    return {**of_first, "seconds": max(end, of_first["joined"]) - (signalled.value or begin)}


resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
context = multiprocessing.get_context("fork")
ready, signalled = context.Value("i"), context.Value("d")
kinds = {"join": (meet, join_bare), "connect": (meet_and_connect, join_bare), "signal": (hear, hear_bare)}
gc.freeze()
nodes = [start(node, range(max(first, 1), first + RANKS_A_NODE)) for first in range(0, SIZE, RANKS_A_NODE)]
for number in range(ROUNDS + 1):
    ours, baseline = (measure(join, 21000 + 2 * number + side) for side, join in enumerate(kinds[WORK]))
    if number:
        report(ours=ours, baseline=baseline)
