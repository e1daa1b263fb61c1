"""A broken launch ends by itself, with its cause."""

import json
import re

import pytest

TEN_SECONDS = {"LIGHTNING_ENVS_TIMEOUT": 10}
JOIN = """
import time
import torch, lightning_envs as envs
from lightning_envs.rendezvous import progress
from reporting import report

progress.INTERVAL_SECONDS = 4
start = time.monotonic()
try:
    launch = envs.init_process_group()
except BaseException as error:
    report(rank=envs.current().rank, error=f"{type(error).__name__}: {error}", seconds=time.monotonic() - start)
    raise
total = torch.ones(1)
torch.distributed.all_reduce(total)
report(rank=launch.rank, total=total.item(), port=launch.main_port)
"""
ADDRESS = "MASTER_ADDR=gpu08 MASTER_PORT=29500"
OPEN_MPI = "mpirun.openmpi -H gpu08,gpu09,gpu10 -n 3"


def by_hand(*processes, address=ADDRESS):
    """Start `(host, variables)` pairs, and fail unless all succeed."""
    starts = "".join(f'ssh {host} {address} {variables} $RUN & pids="$pids $!"; ' for host, variables in processes)
    return f"{starts}status=0; for pid in $pids; do wait $pid || status=1; done; [ $status = 0 ]"


def errors(result, count):
    assert (result.code != 0, len(result.reports)) == (True, count), result.output
    assert "terminate called" not in result.output
    return result.by_rank("error")


@pytest.mark.core
def test_a_rank_never_starts(cluster):
    result = cluster.run("srun -N3 -n5 bash -c '[ $SLURM_PROCID -gt 2 ] || $RUN'", JOIN, env=TEN_SECONDS)
    for error in errors(result, 3):
        assert error.startswith("LaunchTimeout: Missing after 10 s: ranks 3-4 at the rendezvous (on gpu[09-10])")
    assert 10 <= max(result.by_rank("seconds")) < 11
    assert result.output.count("s of 10, still waiting for ranks 3-4") == 2


def test_rank_zero_never_starts(cluster):
    result = cluster.run("srun -N3 -n3 bash -c '[ $SLURM_PROCID = 0 ] || $RUN'", JOIN, env=TEN_SECONDS)
    for error in errors(result, 2):
        assert error.startswith("LaunchTimeout")
        assert "could not reach rank 0 within 10 s: at gpu08:2" in error
        assert "connection was refused" in error
    assert all(10 <= seconds < 11 for seconds in result.by_rank("seconds"))
    assert result.output.count("still waiting for rank 0") == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            f"{OPEN_MPI} bash -c '[ $OMPI_COMM_WORLD_RANK = 1 ] && exec sleep 60; exec $0' $RUN",
            "rank 1 at the rendezvous (on gpu09)",
        ),
        ("mpiexec.hydra -n 2 bash -c '[ $PMI_RANK = 1 ] && exec sleep 20; exec $RUN'", "rank 1 at the rendezvous"),
        (
            "mpiexec.hydra -hosts gpu08,gpu09 -n 2 bash -c '[ $PMI_RANK = 1 ] && exec sleep 20; exec $RUN'",
            "rank 1 at the",
        ),
        ("mpiexec.hydra -hosts gpu08,gpu09 -n 2 bash -c '[ $PMI_RANK = 0 ] && exec sleep 20; exec $RUN'", "for rank 0"),
        ("torchrun --standalone --nproc-per-node=2 --no-python bash -c '[ $RANK = 0 ] || $RUN'", "10 s for rank 0"),
    ],
    ids=["openmpi", "mpich-one-host", "mpich", "mpich-rank-0", "torchrun"],
)
def test_a_missing_rank_under_other_launchers(cluster, line, message):
    cluster.run(line, JOIN, env=TEN_SECONDS).failed_with("LaunchTimeout", message)


def test_a_blocked_port(cluster):
    (cluster.folder / "rules").write_text(
        "table inet t { chain c { type filter hook input priority 0; iifname eth0 tcp dport 29500 drop; }; }\n"
    )
    result = cluster.run("ssh gpu08 nft -f $PWD/rules && MASTER_PORT=29500 srun -N2 -n2 $RUN", JOIN, env=TEN_SECONDS)
    first, second = errors(result, 2)
    assert "rank 1 at the rendezvous (on gpu09)" in first
    assert re.search("gpu08:29500, (where )?nothing answered", second)
    assert max(result.by_rank("seconds")) < 11


@pytest.mark.slow
def test_an_unknown_address(cluster):
    result = cluster.run("MASTER_ADDR=nowhere srun -N2 -n2 $RUN", JOIN, env=TEN_SECONDS)
    first, second = errors(result, 2)
    assert "MASTER_ADDR=nowhere does not resolve" in first
    assert "at nowhere:" in second
    assert "the name did not resolve" in second


@pytest.mark.slow
def test_a_name_that_resolves_late(cluster):
    pods = by_hand(("gpu08", "RANK=0"), ("gpu09", "RANK=1"), address="MASTER_ADDR=pod-0 MASTER_PORT=23456 WORLD_SIZE=2")
    line = f"""(sleep 6; ssh gpu09 'echo 10.77.0.10 pod-0 >>/etc/hosts') & {pods}"""
    assert cluster.run(line, JOIN).succeeded().by_rank("total") == [2, 2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("MASTER_PORT=99999 srun -N2 -n2 $RUN", "MASTER_PORT='99999' is not valid"),
        ("RANK=1 WORLD_SIZE=2 $RUN", "Set MASTER_ADDR to its host and MASTER_PORT"),
        ('srun -N2 -n2 env TRAINER=\'{"strategy": "ddp_spawn"}\' $RUN', "ddp_spawn"),
    ],
    ids=["bad-port", "half-set", "ddp_spawn"],
)
@pytest.mark.slow
def test_bad_input(cluster, line, message):
    cluster.run(line, "train.py", env=TEN_SECONDS).failed_with("LaunchError", message)


@pytest.mark.parametrize(
    ("processes", "message"),
    [
        (
            [("gpu08", "RANK=0 WORLD_SIZE=3"), ("gpu09", "RANK=1 WORLD_SIZE=3"), ("gpu10", "RANK=1 WORLD_SIZE=3")],
            "claim rank 1",
        ),
        ([("gpu08", "RANK=0 WORLD_SIZE=2"), ("gpu09", "RANK=0 WORLD_SIZE=2")], "claim rank 0"),
        ([("gpu08", "RANK=0 WORLD_SIZE=2"), ("gpu08", "RANK=0 WORLD_SIZE=2")], "claim rank 0"),
        ([("gpu08", "RANK=0 WORLD_SIZE=2"), ("gpu09", "RANK=1 WORLD_SIZE=3")], "disagree on the world size"),
    ],
    ids=["two-ones", "two-zeros", "two-zeros-on-a-host", "sizes"],
)
@pytest.mark.slow
def test_contradictions_need_no_deadline(cluster, processes, message):
    assert all(message in error for error in errors(cluster.run(by_hand(*processes), JOIN), len(processes)))


def test_two_ranks_on_one_gpu(cluster):
    """The GPU is mocked."""
    script = """
import torch, lightning_envs
torch.cuda.device_count, torch.cuda.set_device = lambda: 1, lambda device: None
lightning_envs.init_process_group("nccl")
"""
    result = cluster.run("CUDA_VISIBLE_DEVICES=MIG-a mpiexec.hydra -n 2 $RUN", script)
    result.failed_with("Ranks 0 and 1 would both use GPU MIG-a on login", "2 processes there have 1 GPU")


@pytest.mark.parametrize(
    ("culprit", "setting", "message"),
    [
        (0, """TRAINER='{"num_nodes": 3}'""", "num_nodes=3"),
        (1, """TRAINER='{"num_nodes": 3}'""", "num_nodes=3"),
        (1, "MASTER_PORT=x", "MASTER_PORT='x'"),
    ],
)
def test_an_error_on_one_rank_reaches_the_others(cluster, culprit, setting, message):
    (cluster.folder / "task").write_text(f"[ $SLURM_PROCID = {culprit} ] && export {setting}; exec $RUN")
    result = cluster.run("srun -l -N2 -n2 bash task", "train.py")
    lines = [line for line in result.failed_with().output.splitlines() if "LaunchError: " in line and message in line]
    assert sorted(line[0] for line in lines) == ["0", "1"], result.output


SQUATTER = """
import os, socket, subprocess, sys
from torch.distributed import TCPStore
from lightning_envs.core.route import derive_ports
from reporting import report

port = int(os.environ.get("MASTER_PORT") or derive_ports(f"slurm/{os.environ['SLURM_JOB_ID']}/0/0")[0])
if os.environ["SLURM_PROCID"] == "0":
    held = socket.create_server(("", port)) if sys.argv[1] == "silent" else TCPStore("localhost", port, is_master=True)
    report(rank=-1, total=2, port=port)
raise SystemExit(subprocess.call([sys.executable, "join.py"]))
"""


@pytest.mark.parametrize("squatter", ["silent", "store"])
def test_the_first_port_is_taken(cluster, squatter):
    (cluster.folder / "join.py").write_text(JOIN)
    result = cluster.run(f"srun -N2 -n2 $RUN {squatter}", SQUATTER, env=TEN_SECONDS).succeeded()
    taken, first, second = result.by_rank("port")
    assert (result.by_rank("total"), first) == ([2, 2, 2], second)
    assert first != taken


def test_a_given_port_that_is_taken_fails_on_all_ranks(cluster):
    (cluster.folder / "join.py").write_text(JOIN)
    result = cluster.run("MASTER_PORT=29500 srun -N2 -n2 $RUN store", SQUATTER).failed_with()
    assert sum("MASTER_PORT=29500 is already in use on gpu08" in r.get("error", "") for r in result.reports) == 2


@pytest.mark.slow
def test_twenty_steps_meet_at_once_on_one_node(cluster):
    line = "salloc -J many -N1 -n2 bash -c 'for i in $(seq 20); do JOB=$i srun --overlap $RUN & done; wait'"
    result = cluster.run(line, JOIN, env=TEN_SECONDS, timeout=400).succeeded()
    assert [report.get("total") for report in result.reports] == [2] * 40, result.output
    assert len({(report["job"], report["port"]) for report in result.reports}) == 20


def test_calls_in_another_order(cluster):
    script = "import lightning_envs as envs\nenvs.share(str(envs.current().rank), int)"
    cluster.run("mpiexec.hydra -n 2 $RUN", script).failed_with("Rank 0 is at share('0'", "rank 1 is at share('1'")


def test_ipv6(cluster):
    line = by_hand(("gpu08", "RANK=0"), ("gpu08", "RANK=1"), address="MASTER_ADDR=[::1] MASTER_PORT=29500 WORLD_SIZE=2")
    assert cluster.run(line, JOIN).succeeded().by_rank("total") == [2, 2]


@pytest.mark.slow
def test_doctor_with_a_rank_missing(cluster):
    line = "LIGHTNING_ENVS_TIMEOUT=10 srun -N2 -n2 bash -c '[ $SLURM_PROCID = 1 ] || lightning-envs doctor --json'"
    report = json.loads(cluster.run(line).failed_with("doctor failed on gpu08").stdout)
    assert (report["ok"], report["ranks"]) == (False, [])
    assert "rank 1 at the rendezvous (on gpu09)" in report["error"]
