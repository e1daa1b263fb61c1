"""Each reader, their order, and the faults of the snippets that they replace."""

import dataclasses
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_envs import LaunchError, current
from lightning_envs.core import settings
from lightning_envs.core.deadline import Deadline, timeout_seconds
from lightning_envs.core.launch import Launch
from lightning_envs.rendezvous import bootstrap
from lightning_envs.session import session
from tests.unit.environs import BAGUA, LSF, bagua, batch, detect, enter, hydra, openmpi, preset, srun, torchrun, without

ALONE = (None, 0, 1, 0, 1)
ONE_SLURM_TASK = ("slurm", 0, 1, 0, 1)
VIRTUAL = {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": "1"}


def public(launch):
    return launch.launcher, launch.rank, launch.world_size, launch.local_rank, launch.local_world_size


CASES = {
    "nothing": ({}, ALONE),
    "address alone": ({"MASTER_ADDR": "a", "MASTER_PORT": "1", "WORLD_SIZE": "4"}, ALONE),
    "blank rank": ({"RANK": " ", "LIGHTNING_ENVS": ""}, ALONE),
    "adopted ssh login": ({"SLURM_JOB_ID": "7"}, ALONE),
    "step": (srun(rank=3), ("slurm", 3, 4, 1, 2)),
    "uneven step": (srun((3, 1), rank=3), ("slurm", 3, 4, 0, 1)),
    "step without GTIDS": (without(srun((3, 1), rank=2), "SLURM_GTIDS"), ("slurm", 2, 4, 2, 3)),
    "heterogeneous step": (srun((2, 1), rank=2, SLURM_NODEID=0, SLURM_NPROCS=1), ("slurm", 2, 3, 0, 1)),
    "preserve-env": (srun(rank=1, SLURM_NTASKS=64, SLURM_NNODES=9), ("slurm", 1, 4, 1, 2)),
    "job named bash": (srun(rank=1, SLURM_JOB_NAME="bash"), ("slurm", 1, 4, 1, 2)),
    "batch script": (batch(), ONE_SLURM_TASK),
    "batch script, Slurm 26.05": (batch(SLURM_STEP_ID=-5), ONE_SLURM_TASK),
    "batch script with no task count": (without(batch(), "SLURM_NTASKS", "SLURM_NPROCS"), ONE_SLURM_TASK),
    "salloc shell": (without(batch(), "SLURM_PROCID", "SLURM_LOCALID"), ONE_SLURM_TASK),
    "interactive step": (srun((1,), SLURM_STEP_ID=4294967290), ONE_SLURM_TASK),
    "terminal": (srun(SLURM_PTY_PORT=1), ONE_SLURM_TASK),
    "job named interactive": (srun(rank=1, SLURM_JOB_NAME="interactive"), ALONE),
    "SLURM_NTASKS deleted": (without(srun(rank=1), "SLURM_NTASKS"), ALONE),
    "escape overruled": (srun(rank=1, SLURM_JOB_NAME="interactive", LIGHTNING_ENVS="slurm"), ("slurm", 1, 4, 1, 2)),
    "srun --mpi=pmi2": (srun(rank=1, PMI_RANK=1, PMI_SIZE=4, PMI_FD=5), ("slurm", 1, 4, 1, 2)),
    "stale variables": ({**srun(rank=3), **preset(0, 4, LOCAL_RANK=0, NODE_RANK=0)}, ("slurm", 3, 4, 1, 2)),
    "stale incomplete set": (srun(rank=3, RANK=0, WORLD_SIZE=16), ("slurm", 3, 4, 1, 2)),
    "stale NODE_RANK": (srun((1, 1), rank=1, NODE_RANK=0), ("slurm", 1, 2, 0, 1)),
    "unknown inner launcher": ({**srun((1, 1)), **preset(5, 8, LOCAL_RANK=1, LOCAL_SIZE=4)}, ("preset", 5, 8, 1, 4)),
    "mpirun in a batch script": ({**batch(), **openmpi(3, 4)}, ("openmpi", 3, 4, 1, 2)),
    "mpiexec in a step": ({**srun((1, 1)), **hydra(3, 4)}, ("mpich", 3, 4, 1, 2)),
    "srun torchrun": ({**srun((1, 1)), **torchrun()}, ("torchelastic", 3, 4, 1, 2)),
    "mpirun torchrun": ({**openmpi(), **torchrun()}, ("torchelastic", 3, 4, 1, 2)),
    "virtual local rank": (
        torchrun(**VIRTUAL, TORCHELASTIC_ERROR_FILE="logs/none_x/attempt_0/1/error.json"),
        ("torchelastic", 3, 4, 1, 2),
    ),
    "virtual local rank, no logs": (torchrun(2, 3, node=1, **VIRTUAL), ("torchelastic", 2, 3, 1, 2)),
    "bagua launch": ({**srun((1, 1)), **bagua()}, ("bagua", 3, 4, 1, 2)),
    "bagua run": ({**torchrun(), **BAGUA}, ("bagua", 3, 4, 1, 2)),
    "a user's Bagua setting": (torchrun(BAGUA_SERVICE_PORT=1), ("torchelastic", 3, 4, 1, 2)),
    "Bagua settings alone": (BAGUA, ALONE),
    "pod": (preset(), ("preset", 1, 2, 0, 1)),
    "pod that counts GPUs": (preset(1, 8, PET_NNODES=2, PET_NPROC_PER_NODE=4), ("preset", 1, 2, 0, 1)),
    "no local size": (preset(3, 4, LOCAL_RANK=1), ("preset", 3, 4, 1, None)),
    "one process needs no address": ({"RANK": "0", "WORLD_SIZE": "1"}, ("preset", 0, 1, 0, 1)),
    "spaces and a carriage return": (preset(" 1\r", "2 "), ("preset", 1, 2, 0, 1)),
    "independent": (srun(rank=3, LIGHTNING_ENVS=" Independent\r"), ALONE),
    "a launcher by name": ({**srun(rank=3), **torchrun(), "LIGHTNING_ENVS": "SLURM"}, ("slurm", 3, 4, 1, 2)),
    "jsrun": ({**LSF, **openmpi()}, ("lsf", 1, 2, 1, None)),
}


@pytest.mark.parametrize(("environ", "expected"), CASES.values(), ids=CASES)
def test_detects(environ, expected):
    assert public(detect(environ)) == expected


def test_current_is_frozen():
    enter(srun(rank=3))
    assert public(current()) == ("slurm", 3, 4, 1, 2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        current().rank = 0


@pytest.mark.parametrize("environ", [bagua(), {**torchrun(), **BAGUA}], ids=["NODE_RANK", "GROUP_RANK"])
def test_bagua_node_rank(environ):
    assert detect(environ).node_rank == 1


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (without(preset(), "WORLD_SIZE"), "WORLD_SIZE is not set"),
        (preset(LOCAL_WORLD_SIZE=2), "LOCAL_RANK is not set"),
        (without(bagua(), "MASTER_PORT", "NODE_RANK"), "MASTER_PORT, NODE_RANK are not set"),
        (without(openmpi(), "OMPI_COMM_WORLD_SIZE"), "OMPI_COMM_WORLD_SIZE is not set"),
        (without(srun(), "SLURM_PROCID"), "SLURM_PROCID is not set"),
        (preset("one"), "RANK='one' is not valid. It must be a whole number"),
        (preset(2), "RANK='2' is not valid. It must be a whole number from 0 to 1"),
        (srun(SLURM_STEP_NODELIST="--help"), "SLURM_STEP_NODELIST="),
        (srun(SLURM_JOB_ID="7;ls"), "SLURM_JOB_ID="),
        (srun(SLURM_STEP_TASKS_PER_NODE="2(x3)"), "add up to 4"),
        (torchrun(2, 7, node=1, nodes=3, **VIRTUAL), "--log-dir"),
        ({"LIGHTNING_ENVS": "slrum"}, "LIGHTNING_ENVS='slrum' .* auto, off, independent, .*bagua"),
        (openmpi(LIGHTNING_ENVS="slurm"), "slurm did not start this process"),
    ],
)
def test_refuses(environ, message):
    with pytest.raises(LaunchError, match=message):
        detect(environ)


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (srun(MASTER_PORT=70000), "MASTER_PORT='70000' is not valid. It must be a whole number from 1 to 65535"),
        (srun(MASTER_PORT="29_500"), "MASTER_PORT='29_500'"),
        (srun(MASTER_ADDR="gpu08:29500"), "MASTER_ADDR='gpu08:29500' is not valid. .* without a port"),
        (srun(MASTER_ADDR="a; reboot"), "MASTER_ADDR="),
        (srun(MASTER_ADDR="gpu[08-09]"), "MASTER_ADDR="),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "Set MASTER_ADDR"),
    ],
)
def test_a_bad_address_is_refused_only_when_the_ranks_meet(environ, message):
    enter(environ)
    launch = current()
    with pytest.raises(LaunchError, match=message):
        session().meet(launch, Deadline(1))


@pytest.mark.parametrize(("typed", "meant"), [("[::1]", "::1"), ("fe80::1%ib0", "fe80::1%ib0"), (" a_b.c \r", "a_b.c")])
def test_addresses(typed, meant):
    launch = detect(srun(MASTER_ADDR=typed, MASTER_PORT=" 1234\r"))
    assert (launch.main_address, launch.main_port) == (meant, 1234)


@pytest.mark.parametrize(("value", "seconds"), [("", 1800), (" 2.5\r", 2.5)])
def test_timeout(value, seconds):
    enter({"LIGHTNING_ENVS_TIMEOUT": value})
    assert (timeout_seconds(), timeout_seconds(7)) == (seconds, 7)


def slurm_route(**more):
    launch = detect(srun(**more))
    return bootstrap.find_route(launch, session().launchers.of(launch), Deadline(1), listen=None)


def test_slurm_meets_on_the_first_node_of_the_step_not_of_the_job():
    assert slurm_route().hosts == ("gpu08",)
    assert [slurm_route(rank=rank).hosts_bootstrap for rank in range(4)] == [True, False, False, False]


def test_slurm_uses_the_users_address_and_port():
    found = slurm_route(MASTER_ADDR="gpu09", MASTER_PORT=8964)
    assert (found.hosts, found.ports[0]) == (("gpu09",), 8964)


def test_ports_differ_between_launches_and_not_between_ranks():
    launches = [{}, {"SLURM_STEP_ID": 1}, {"SLURM_RESTART_COUNT": 1}, {"SLURM_JOB_ID": 78}]
    assert len({slurm_route(**more).ports[0] for more in launches}) == 4
    assert slurm_route(rank=0).ports == slurm_route(rank=3).ports
    assert max(slurm_route().ports) < 32768


@given(st.data(), st.lists(st.integers(1, 4), min_size=1, max_size=5))
def test_any_layout_of_a_step(data, counts):
    """Ranks may be dealt to nodes in any order, and Slurm writes runs of equal counts as `2(x3)`."""
    nodes = data.draw(st.permutations([node for node, count in enumerate(counts) for _ in range(count)]))
    runs = [(count, len(list(run))) for count, run in itertools.groupby(counts)]
    written = ",".join(f"{count}(x{length})" if length > 1 else str(count) for count, length in runs)
    for rank, node in enumerate(nodes):
        mates = [other for other, its_node in enumerate(nodes) if its_node == node]
        own = {"SLURM_PROCID": rank, "SLURM_NODEID": node, "SLURM_LOCALID": mates.index(rank)}
        launch = detect(srun(counts, SLURM_STEP_TASKS_PER_NODE=written, SLURM_GTIDS=",".join(map(str, mates)), **own))
        assert public(launch) == ("slurm", rank, len(nodes), mates.index(rank), counts[node])
        assert (launch.node_rank, launch.num_nodes, launch.even) == (node, len(counts), len(set(counts)) == 1)


BASES = [environ for environ, _ in CASES.values()]
NAMES = sorted({name for environ in BASES for name in environ} | {settings.PARENT, "SLURM_ARRAY_JOB_ID", "PMI_ID"})
VALUES = st.one_of(st.text(), st.integers(-2, 9).map(str), st.sampled_from(["", "9" * 5000, "{}", "[]", "\udcff", "²"]))


@pytest.mark.parametrize("name", [*session().launchers.all(), "auto"])
@given(st.sampled_from(BASES), st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=4))
def test_any_mapping_gives_a_record_or_none_or_a_launch_error(name, base, changes):
    try:
        launch = (detect if name == "auto" else session().launchers.all()[name].read)({**base, **changes})
    except LaunchError as error:
        assert error.__cause__ is None, "a reader crashed"  # noqa: PT017
        return
    if launch is not None:
        assert isinstance(launch, Launch)
        assert 0 <= launch.rank < launch.world_size
        assert 0 <= launch.local_rank < (launch.local_world_size or launch.world_size) <= launch.world_size
        assert launch.main_port is None or 0 < launch.main_port < 65536
