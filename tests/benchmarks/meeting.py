"""Rank 0 is a process, and the other ranks are threads of a second one, released together."""

import multiprocessing
import os
import resource
import sys
import threading
import time

from reporting import report
from torch.distributed import TCPStore

from lightning_envs.deadline import Deadline
from lightning_envs.launch import Launch
from lightning_envs.meeting.roll_call import Meeting

SIZE, ROUNDS = map(int, sys.argv[1:])
RANKS_A_NODE = 8


def meet(rank, port):
    node, local_rank = divmod(rank, RANKS_A_NODE)
    launch = Launch(
        "bagua", rank, SIZE, local_rank, RANKS_A_NODE, node, SIZE // RANKS_A_NODE, True, "localhost", port, "bench"
    )
    deadline = Deadline(300)
    meeting = Meeting(launch, deadline)
    meeting.call_roll(deadline)
    return meeting


def join_bare(rank, port):
    return TCPStore("localhost", port, SIZE, is_master=rank == 0)


def resident_kib():
    with open("/proc/self/statm") as status:
        return int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 1024


def first_rank(join, port, results, over):
    before = resident_kib()
    held = join(0, port)
    results.put((time.monotonic(), resident_kib() - before))
    over.wait(300)
    del held


def other_ranks(join, port, results, over):
    held, ends, go = [], [], threading.Event()

    def rank(number):
        go.wait()
        held.append(join(number, port))
        ends.append(time.monotonic())

    threads = [threading.Thread(target=rank, args=(number,)) for number in range(1, SIZE)]
    for thread in threads:
        thread.start()
    # Rank 0 is listening by then, so that the baseline never backs off.
    time.sleep(0.5)
    start = time.monotonic()
    go.set()
    for thread in threads:
        thread.join()
    assert len(ends) == SIZE - 1
    results.put((max(ends), start))


def measure(join, port):
    context = multiprocessing.get_context("fork")
    first, others, over = context.Queue(), context.Queue(), context.Event()
    processes = [
        context.Process(target=f, args=(join, port, q, over)) for f, q in [(first_rank, first), (other_ranks, others)]
    ]
    for process in processes:
        process.start()
    (first_end, kib), (others_end, start) = first.get(timeout=300), others.get(timeout=300)
    over.set()
    for process in processes:
        process.join(60)
    return max(first_end, others_end) - start, kib


resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
for number in range(ROUNDS):
    ours, kib = measure(meet, 21000 + number)
    report(ours=ours, kib=kib, baseline=measure(join_bare, 22000 + number)[0])
