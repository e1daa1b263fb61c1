"""One job on every platform. Intel MPI and Grid Engine are real; for the others, the variables are set by hand."""

import json
import re

import pytest

from tests.cluster.harness import GRID_ENGINE, INTEL_MPI, ROOT
from tests.conftest import skip_outside_ci
from tests.launches.cases import Case, fault
from tests.launches.test_endings import batches, in_peace, weights
from tests.unit import platforms

slow = pytest.mark.slow
MPIRUN = "mpirun.openmpi --bind-to none"


@pytest.fixture
def others():
    if not (INTEL_MPI.exists() and GRID_ENGINE.exists()):
        skip_outside_ci("Intel MPI and Grid Engine are not there: run tests/cluster/install-others")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case("$INTEL mpiexec -hosts gpu09,gpu08 -ppn 2 -n 3 $RUN", 3), id="intel-mpi"),
        pytest.param(
            Case('sbatch-wait -N2 -n2 --wrap "$INTEL mpirun $RUN"', 4, trainer={"devices": 2}),
            id="intel-mpi-one-rank-a-node-in-slurm",
            marks=slow,
        ),
        pytest.param(Case(f"qsub -sync y -pe 2-a-host 4 -b y {MPIRUN} $RUN", 4), id="grid-engine", marks=slow),
        pytest.param(Case("qsub -sync y -b y $RUN", 2, trainer={"devices": 2}), id="grid-engine-alone", marks=slow),
    ],
)
def test_a_real_launch(cluster, others, case):
    assert fault(case, cluster) is None


def on_their_hosts(tasks):
    """A shell line that starts each task on its host, with its variables."""
    lines = [f"ssh {host} $PWD/task-{number} $RUN & tasks+=($!)" for number, (host, _) in enumerate(tasks)]
    return "; ".join([*lines, 'for task in "${tasks[@]}"; do wait $task || failed=1; done; [[ -z $failed ]]'])


def write_tasks(folder, tasks):
    for number, (_, environ) in enumerate(tasks):
        lines = [f"#!/usr/bin/env python3\nimport os, sys\nos.chdir({str(folder)!r})"]
        lines.append(f"os.execve(sys.argv[1], sys.argv[1:], {{**os.environ, **{environ!r}}})")
        (path := folder / f"task-{number}").write_text("\n".join(lines))
        path.chmod(0o755)
    return on_their_hosts(tasks)


BY_DEFAULT = ("awsbatch", "blaunch, a task a host", "pals, by the node file")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in BY_DEFAULT else slow) for name in platforms.ALL]
)
def test_a_launch_by_its_contract(cluster, name):
    tasks = platforms.ALL[name](cluster.folder)
    devices = 2 if len(tasks) == len(dict(tasks)) else None
    case = Case(write_tasks(cluster.folder, tasks), len(tasks) * (devices or 1), trainer={"devices": devices or "auto"})
    assert fault(case, cluster) is None


@pytest.mark.parametrize("name", [pytest.param("kubeflow trainer"), pytest.param("skypilot", marks=slow)])
def test_a_platform_that_starts_its_pods_again(cluster, name):
    once = write_tasks(cluster.folder, platforms.ALL[name](cluster.folder))
    env = {"STOP": "1 training 4", "HOW": "kill -TERM $OWN_PID"}
    result = cluster.run(f"! ({once}) && ({once}) && lightning-envs status --json", "resumable.py", env=env).succeeded()
    (run,) = json.loads(result.stdout.splitlines()[-1])["runs"]
    assert [attempt["end"] for attempt in run["attempts"]] == ["terminated", "finished"]
    assert (batches(result), weights(result)) == (30, in_peace(cluster))


def batch_script(cluster, *lines):
    (cluster.folder / "job.sh").write_text("\n".join([*lines, ""]))


def documented_script(cluster, number, ours):
    script = re.findall("```bash\n(.*?)```", (ROOT / "docs/clusters.md").read_text(), re.DOTALL)[number]
    ours = {"mpirun": "mpirun.openmpi", "python train.py": "$RUN", **ours}
    batch_script(cluster, re.sub("|".join(ours), lambda match: ours[match[0]], script))


@slow
def test_grid_engine_warns_and_requeues(cluster, others):
    """The run is longer than two soft limits. Grid Engine warns only once, and does not count past one restart."""
    documented_script(cluster, 1, {"smp 2": "2-a-host 2", "3:55:00": "30"})
    line = "qsub-wait job.sh && lightning-envs status --json"
    result = cluster.run(line, "resumable.py", env={"PAUSE": 1.8}, timeout=500).succeeded()
    assert (batches(result), weights(result)) == (30, in_peace(cluster)), result.output
    (run,) = json.loads(result.stdout.splitlines()[-1])["runs"]
    *stops, last = (attempt["end"] for attempt in run["attempts"])
    assert ("Got SIGUSR1" in result.output, "The job ends within 10 s" in result.output) == (True, True)
    assert (len(stops) >= 2, set(stops), last) == (True, {"warned"}, "finished")


@slow
def test_grid_engine_and_a_stop_before_the_limit(cluster, others):
    documented_script(cluster, 0, {"mpi 4": "1-a-host 2", "4:00:00": "0:1:0", "5m": "35s"})
    result = cluster.run("qsub-wait job.sh", "resumable.py", env={"PAUSE": 1}, timeout=400).succeeded()
    assert "The job ends within 35 s" in result.output
    assert (batches(result), weights(result)) == (30, in_peace(cluster))


@slow
def test_a_job_that_qdel_warns_stays_deleted(cluster, others):
    batch_script(cluster, "#$ -notify", "exec $RUN")
    env = {"PAUSE": 0.5, "STOP": "0 training 2", "HOW": "qdel $JOB_ID"}
    result = cluster.run("qsub-wait job.sh", "resumable.py", env=env).succeeded()
    assert ("Got SIGUSR2. Saved step" in result.output, weights(result)) == (True, [])


@slow
def test_grid_engine_runs_a_stalled_job_again(cluster, others):
    batch_script(cluster, "#$ -pe 1-a-host 2", f"exec {MPIRUN} $RUN")
    env = {"STOP": "1 training 9", "HOW": "sleep 600", "EVERY": 4}
    env |= {"LIGHTNING_ENVS_STALL": 5, "LIGHTNING_ENVS_ON_STALL": "restart"}
    result = cluster.run("qsub-wait job.sh", "resumable.py", env=env, timeout=300).succeeded()
    assert re.search(r"Resuming from this run's checkpoint .* \(step 8\)", result.output), result.output
    assert weights(result) == in_peace(cluster)


@slow
@pytest.mark.parametrize(("hosts", "how", "limit"), [("2-a-host", "SIGUSR1", 600), ("1-a-host", "it stops", 300)])
def test_doctor_in_grid_engine(cluster, others, hosts, how, limit):
    batch_script(cluster, f"#$ -pe {hosts} 2 -l s_rt=300,h_rt=600", f"{MPIRUN} lightning-envs doctor --json >report")
    cluster.run("qsub-wait job.sh").succeeded()
    job = json.loads((cluster.folder / "report").read_text())["job"]
    assert (job["scheduler"], job["warned"], job["saved"], job["run_again"]) == ("gridengine", True, True, True)
    assert how in job["reasons"]["warned"]
    assert limit - 100 < job["seconds_left"] <= limit
    assert not (cluster.folder / ".lightning_envs").exists()
