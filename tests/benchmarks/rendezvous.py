"""Rank 0 is a process, and the other ranks are processes of up to 8 threads, released together."""

import gc
import multiprocessing
import os
import resource
import sys
import threading
import time

from reporting import report
from torch.distributed import TCPStore

from lightning_envs import Launch, Launcher
from lightning_envs.core.deadline import Deadline
from lightning_envs.rendezvous.rendezvous import Rendezvous
from lightning_envs.schedulers.base import Scheduler

SIZE, ROUNDS = map(int, sys.argv[1:])
RANKS_A_NODE = 8


def meet(rank, port):
    node, local_rank = divmod(rank, RANKS_A_NODE)
    place = {"rank": rank, "world_size": SIZE, "local_rank": local_rank, "local_world_size": RANKS_A_NODE}
    launch = Launch(**place, node_rank=node, main_address="localhost", main_port=port)
    deadline = Deadline(300)
    rendezvous = Rendezvous(launch, Launcher(), Scheduler(), deadline)
    rendezvous.complete(None, lambda known: "bench", deadline)
    return rendezvous


def join_bare(rank, port):
    return TCPStore("localhost", port, SIZE, is_master=rank == 0)


def resident_kib():
    with open("/proc/self/statm") as status:
        return int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 1024


def first_rank(join, port, results, over):
    memory, processor = resident_kib(), time.process_time()
    held = join(0, port)
    joined, memory = time.monotonic(), resident_kib() - memory
    over.wait(120)
    results.put({"joined": joined, "kib": memory, "cpu": time.process_time() - processor})
    del held


def node(join, port, ranks, go, results, over):
    held, ends, released = [], [], threading.Event()

    def rank(number):
        released.wait()
        held.append(join(number, port))
        ends.append(time.monotonic())

    threads = [threading.Thread(target=rank, args=(number,)) for number in ranks]
    for thread in threads:
        thread.start()
    results.put("ready")
    go.wait(120)
    released.set()
    for thread in threads:
        thread.join()
    assert len(ends) == len(ranks)
    results.put(max(ends))
    over.wait(120)


def measure(join, port):
    context = multiprocessing.get_context("fork")
    results, go, over = context.SimpleQueue(), context.Event(), context.Event()
    blocks = [range(max(first, 1), first + RANKS_A_NODE) for first in range(0, SIZE, RANKS_A_NODE)]
    nodes = [context.Process(target=node, args=(join, port, ranks, go, results, over)) for ranks in blocks]
    for process in nodes:
        process.start()
    assert all(results.get() == "ready" for _ in nodes)
    first = context.Process(target=first_rank, args=(join, port, results, over))
    first.start()
    # Rank 0 is listening by then, so that the baseline never backs off.
    time.sleep(0.2)
    start = time.monotonic()
    go.set()
    end = max(results.get() for _ in nodes)
    over.set()
    of_first = results.get()
    for process in [first, *nodes]:
        process.join(60)
    return {**of_first, "seconds": max(end, of_first["joined"]) - start}


resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
gc.freeze()
for number in range(ROUNDS):
    report(ours=measure(meet, 21000 + number), baseline=measure(join_bare, 22000 + number))
