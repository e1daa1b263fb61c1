"""From a step's variables to the rank and the bootstrap store, against submitit's list of the same hosts."""

import itertools
import os
import sys
import timeit

from reporting import report
from submitit.slurm.slurm import _parse_node_list

import lightning_envs
from lightning_envs.core.deadline import Deadline
from lightning_envs.launchers.hostlist import first_host
from lightning_envs.rendezvous import bootstrap
from lightning_envs.session import session

HOSTS = ",".join(f"rack{rack:03}n[000-255]" for rack in range(256))
CALLS = itertools.count()
os.environ.update(SLURM_JOB_ID="1", SLURM_STEP_ID="0", SLURM_PROCID="9", SLURM_NODEID="9", SLURM_LOCALID="0")
os.environ.update(dict.fromkeys(["SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES"], "65536"))
os.environ.update(SLURM_STEP_NODELIST=HOSTS, SLURM_STEP_TASKS_PER_NODE="1(x65536)")


def ours():
    # Or the launch would be known from the call before.
    os.environ["CALL"] = str(next(CALLS))
    first_host.cache_clear()
    launch = lightning_envs.current()
    return bootstrap.find_route(launch, session().launchers.of(launch), Deadline(1), listen=None).hosts[0]


def baseline():
    return _parse_node_list(HOSTS)[0]


assert ours() == baseline()
for _ in range(int(sys.argv[1])):
    report(ours=timeit.timeit(ours, number=20) / 20, baseline=timeit.timeit(baseline, number=20) / 20)
