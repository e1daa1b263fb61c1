"""Other tools inside a Slurm step. Their processes inherit the step's variables, but the second task never comes."""

import pytest

from tests.launches.test_requeue import assert_resumed_exactly

FITS = {"pool": 2, "child": 1, "accelerate": 1, "optuna": 2, "jupyter": 1, "dask": 1, "ray": 2}
SETTINGS = {"LIGHTNING_ENVS_TIMEOUT": 20, "RAY_USAGE_STATS_ENABLED": 0}


@pytest.mark.parametrize("tool", [pytest.param(tool, marks=pytest.mark.slow if tool == "ray" else []) for tool in FITS])
@pytest.mark.parametrize(
    ("tasks", "mode"),
    [(2, "auto"), *(pytest.param(*case, marks=pytest.mark.slow) for case in [(1, "auto"), (2, "off")])],
)
def test_still_works(cluster, tool, tasks, mode):
    line = f"srun -J tools -N1 --ntasks-per-node={tasks} $RUN {tool}"
    result = cluster.run(line, "neighbour.py", env={**SETTINGS, "LIGHTNING_ENVS": mode}, timeout=300).succeeded()
    assert [(report["world_size"], report["steps"]) for report in result.reports] == [(1, 2)] * FITS[tool]


def test_accelerate_launches_the_ranks(cluster):
    line = "srun -n1 accelerate launch --multi_gpu --num_processes=2 --main_process_ip=127.0.0.1 --no_python $RUN"
    assert cluster.run(line, "train.py").succeeded().by_rank("world_size") == [2, 2]


SUBMIT = """
import subprocess, time, submitit
import preemptible

executor = submitit.SlurmExecutor("logs")
executor.update_parameters(nodes=2, ntasks_per_node=1, time=60, additional_parameters={"requeue": True})
job = executor.submit(preemptible.main)
while state := subprocess.check_output(["squeue", "-h", "-o", "%r"], text=True):
    if "BeginTime" in state:
        subprocess.run(["scontrol", "update", f"JobId={job.job_id}", "StartTime=now"])
    time.sleep(0.3)
print(job.stdout(), job.stderr())
"""


@pytest.mark.parametrize(
    ("name", "evidence"),
    [("USR2", "Caught signal SIGUSR2"), pytest.param("USR1", "Requeueing job", marks=pytest.mark.slow)],
)
def test_submitit_requeues_after_the_save(cluster, name, evidence):
    env = {"SIGNAL": f"scancel --signal={name} $SLURM_JOB_ID"}
    result = cluster.run("$RUN # calls sbatch", SUBMIT, env=env).succeeded()
    assert_resumed_exactly(result, 2)
    assert evidence in result.output
