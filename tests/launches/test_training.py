"""An unedited script trains as one job, under the real launchers."""

import importlib.util
import subprocess
from pathlib import Path

import pytest

from tests.cluster.harness import BIN, OPENMPI5
from tests.launches.cases import ORDINARY, UNUSUAL, Case, fault

CORE = (
    *("slurm-uneven", "slurm-batch-without-srun", "slurm-sweep-is-not-merged", "slurm-unified-fabric"),
    *("openmpi-two-trainers", "hydra-two-hosts", "torchrun-standalone"),
)
ALSO_BY_DEFAULT = (
    *("slurm-one-task-a-node", "slurm-rank-zero-elsewhere", "slurm-names-do-not-resolve", "slurm-own-name-is-loopback"),
    *("slurm-heterogeneous", "slurm-terminal-shell", "slurm-independent-tasks", "openmpi-uneven-by-node"),
    *("bagua-one-host", "variables-set-by-hand", "salloc-names-the-job-itself", "submitted-from-a-step"),
)


def marked(name):
    return pytest.param(
        name, marks=pytest.mark.core if name in CORE else () if name in ALSO_BY_DEFAULT else pytest.mark.slow
    )


@pytest.mark.parametrize("name", [marked(name) for name in (*ORDINARY, *UNUSUAL)])
def test_launch(cluster, name):
    case = {**ORDINARY, **UNUSUAL}[name]
    if "--virtual-local-rank" in case.line:
        require_torchrun_option("--virtual-local-rank")
    assert fault(case, cluster) is None


def require_torchrun_option(option):
    if option not in subprocess.run([BIN / "torchrun", "--help"], capture_output=True, text=True, timeout=120).stdout:
        pytest.skip(f"this torch has no {option}")


def mpich_library(cluster):
    """mpi4py looks for MPICH under the name that Debian does not use."""
    (link := cluster.folder / "libmpi.so.12").symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
    return link


needs_mpi4py = pytest.mark.skipif(importlib.util.find_spec("mpi4py") is None, reason="mpi4py is not installed")


@needs_mpi4py
@pytest.mark.slow
@pytest.mark.parametrize("when", ["never", "before", "after"])
@pytest.mark.parametrize("mpi", ["openmpi4", "openmpi5", "mpich"])
def test_users_own_mpi_still_works(cluster, mpi, when):
    if mpi == "openmpi5" and not OPENMPI5.exists():
        pytest.skip("Open MPI 5 is not installed: run tests/cluster/install-openmpi5")
    line, library = {
        "openmpi4": ("mpirun.openmpi -H gpu10:2,gpu08:1 -n 3 --bind-to none", "libmpi.so.40"),
        "openmpi5": (f"{OPENMPI5}/bin/mpirun -H gpu10:2,gpu08:1 -n 3 --bind-to none", f"{OPENMPI5}/lib/libmpi.so.40"),
        "mpich": ("mpiexec.hydra -hosts gpu10,gpu08 -n 2", mpich_library(cluster)),
    }[mpi]
    env = {"MPI4PY": when, "MPI4PY_LIBMPI": library, "LD_LIBRARY_PATH": cluster.folder}
    case = Case(f"{line} $RUN", size=2 if mpi == "mpich" else 3, env=env)
    assert fault(case, cluster) is None


@needs_mpi4py
def test_rank_zero_gets_the_run_id_alone_and_then_starts_mpi(cluster):
    script = """
import lightning_envs
from reporting import report

early = lightning_envs.run_id() if lightning_envs.current().rank == 0 else None
from mpi4py import MPI

early = MPI.COMM_WORLD.bcast(early)
report(rank=lightning_envs.init_process_group().rank, is_same=lightning_envs.run_id() == early)
"""
    env = {"MPI4PY_LIBMPI": mpich_library(cluster), "LD_LIBRARY_PATH": cluster.folder, "LIGHTNING_ENVS_TIMEOUT": 60}
    result = cluster.run("mpiexec.hydra -hosts gpu10,gpu08 -n 2 $RUN", script, env=env).succeeded()
    assert result.by_rank("is_same") == [True, True]


def test_open_mpi_without_a_pmix_library(cluster):
    script = """
import lightning_envs
from lightning_envs.launchers import pmix
from lightning_envs.session import session
from reporting import report

pmix.hosts_by_rank = lambda count: None
launch = lightning_envs.init_process_group()
report(rank=launch.rank, address=launch.main_address, source=session().held(launch).route.source)
"""
    result = cluster.run("mpirun.openmpi -H gpu10,gpu08 -n 2 $RUN", script).succeeded()
    assert result.by_rank("address") == ["gpu10", "gpu10"]
    assert all("broadcast" in source for source in result.by_rank("source"))


def test_rank_zero_logs_one_line(cluster):
    result = cluster.run("MASTER_PORT=12345 srun -N2 -n2 $RUN", "train.py", env={"RUNS": 2}).succeeded()
    assert result.output.count("slurm, 2 processes on 2 nodes, main address gpu08:12345") == 1


def test_one_spawned_child_a_node_trains_as_in_stock(cluster):
    reports = cluster.run("srun -N2 --ntasks-per-node=1 $RUN", "spawning.py").succeeded().reports
    assert sorted(report["rank"] for report in reports) == [0, 1]
    # The unseeded ranks begin apart, and only one job brings them together.
    assert [len({report[moment] for report in reports}) for moment in ("before", "after")] == [2, 1]
