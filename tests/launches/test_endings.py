"""The ways in which a job ends, for real. Each run must end with the weights of stock Lightning left in peace."""

import json
import re
import shutil

import pytest

from tests.cluster.harness import ROOT, TESTS
from tests.launches.test_requeue import TO_ITSELF, TO_THE_STEPS

slow = pytest.mark.slow
ON_TWO_NODES = 'sbatch-requeued -N2 -n2 --wrap "srun $RUN"'
TORCHRUN = "torchrun --standalone --nproc-per-node=2 --no-python"
PREEMPT = "sbatch -p urgent -N3 --exclusive --wrap true"


def weights(result):
    return sorted((r["rank"], r["weights"]) for r in result.reports if "weights" in r)


def batches(result):
    return sum(r.get("rank") == 0 and "samples" in r for r in result.reports)


def in_peace(cluster, ranks=2, **trainer):
    env = {"LIGHTNING_ENVS": "off", "TRAINER": json.dumps({"devices": ranks, **trainer})}
    return weights(cluster.run(f"{TORCHRUN} $RUN" if ranks > 1 else "$RUN", "resumable.py", env=env).succeeded())


def from_the_manual(word):
    blocks = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/endings.md").read_text(), re.DOTALL)
    return next(block for block in blocks if word in block)


def follow_the_manual(cluster, word):
    (cluster.folder / "job.sh").write_text(from_the_manual(word))
    for name, source in {"train.py": "resumable.py", "reporting.py": "reporting.py"}.items():
        shutil.copy(TESTS / "scripts" / source, cluster.folder / name)


@pytest.mark.parametrize(
    ("kind", "send"),
    [
        pytest.param({"FABRIC": 1}, TO_THE_STEPS, id="fabric"),
        pytest.param({}, TO_ITSELF, id="plain", marks=slow),
        pytest.param({}, PREEMPT, id="plain, pre-empted", marks=slow),
    ],
)
def test_a_loop_of_the_scripts_own(cluster, kind, send):
    result = cluster.run(ON_TWO_NODES, "own_loop.py", env={**kind, "SIGNAL": send}, GRACE_TIME="5").succeeded()
    first, second = (r["stopped"] for r in result.reports if "stopped" in r)
    assert {r["first"] for r in result.reports if "first" in r} == {first} == {second}
    assert weights(result) == weights(cluster.run("srun -N2 -n2 $RUN", "own_loop.py", env=kind).succeeded())


@slow
def test_pre_emption_with_a_grace_time(cluster):
    env = {"STOP": "0 training 3", "HOW": PREEMPT, "PAUSE": 0.3}
    result = cluster.run(ON_TWO_NODES, "resumable.py", env=env, GRACE_TIME="8").succeeded()
    assert "is being pre-empted" in result.output
    assert (batches(result), weights(result)) == (30, in_peace(cluster))


@slow
def test_a_job_that_is_large_enough_to_gather_by_hosts(cluster):
    srun, trainer = "srun -N3 --ntasks-per-node=6 $RUN", {"max_epochs": 12, "devices": 6, "num_nodes": 3}
    env = {"TRAINER": json.dumps(trainer)}
    stops = {"STOP": "10 training 15", "HOW": "kill -USR1 $OWN_PID", "LIGHTNING_ENVS_SAVE_EVERY": "1s"}
    line = f'sbatch-requeued -N3 --ntasks-per-node=6 --wrap "{srun}"'
    result = cluster.run(line, "resumable.py", env={**env, **stops}, timeout=500).succeeded()
    stock = cluster.run(srun, "resumable.py", env={**env, "LIGHTNING_ENVS": "off"}, timeout=300).succeeded()
    assert ("Resuming from" in result.output, batches(result), len(weights(result))) == (True, 24, 18)
    assert weights(result) == weights(stock)


@slow
def test_pre_emption_in_a_test(cluster):
    env = {"STAGE": "test", "FAULT": f"{PREEMPT}; sleep 3", "CULPRIT": 0}
    result = cluster.run(f"{ON_TWO_NODES} && scontrol show job 1", "stalling.py", env=env, GRACE_TIME="5").succeeded()
    assert ("Got SIGTERM during `test`" in result.output, "Restarts=1" in result.stdout) == (True, True)


@slow
def test_a_failed_node_goes_back_to_the_scripts_checkpoint(cluster):
    fail = "scontrol update NodeName=$SLURMD_NODENAME State=DOWN Reason=test; kill -KILL $OWN_PID"
    result = cluster.run(ON_TWO_NODES, "resumable.py", env={"STOP": "1 training 19", "HOW": fail, "EVERY": 4})
    assert "saved/epoch=1-step=16.ckpt" in result.succeeded().output
    assert weights(result) == in_peace(cluster)


@pytest.mark.parametrize("how", ["kill -KILL $OWN_PID", pytest.param("sleep 600", marks=slow)])
def test_a_fault_before_the_first_periodic_save_goes_back_to_a_spare(cluster, how):
    env = {"STOP": "1 training 25", "HOW": how, "PAUSE": 0.2, "LIGHTNING_ENVS_SAVE_EVERY": "1m"}
    env.update(LIGHTNING_ENVS_STALL="6s", LIGHTNING_ENVS_ON_STALL="restart")
    line = 'sbatch-requeued -N2 -n2 --wrap "srun --kill-on-bad-exit $RUN || scontrol requeue \\$SLURM_JOB_ID"'
    result = cluster.run(line, "resumable.py", env=env).succeeded()
    assert ("Resuming from" in result.output, batches(result) < 50) == (True, True), result.output
    assert weights(result) == in_peace(cluster)


@slow
def test_a_two_minute_fit_under_a_limit_of_one(cluster):
    env = {"PAUSE": 2, "LIGHTNING_ENVS_STOP_BEFORE": "10s"}
    result = cluster.run('sbatch-requeued --time=1 --wrap "srun $RUN"', "resumable.py", env=env, timeout=400)
    assert result.succeeded().output.count("The job ends within 10 s") >= 2
    assert (batches(result), weights(result)) == (60, in_peace(cluster, 1))


@slow
def test_the_manuals_script_runs_again_after_a_kill(cluster):
    follow_the_manual(cluster, "--kill-on-bad-exit")
    fault = "STOP='1 training 19' HOW='kill -KILL $OWN_PID' EVERY=4"
    result = cluster.run(f"OMP_NUM_THREADS=1 REPORTS=$PWD/reports.jsonl {fault} sbatch-requeued job.sh").succeeded()
    assert ("Resuming from" in result.output, weights(result)) == (True, in_peace(cluster)), result.output


@slow
@pytest.mark.parametrize("word", ["--dependency", "--array"])
def test_the_manuals_chains_of_three_jobs(cluster, word):
    follow_the_manual(cluster, "REQUEUE=off")
    line = f"""export OMP_NUM_THREADS=1 REPORTS=$PWD/reports.jsonl STOP='0 training 20' HOW='{TO_ITSELF}'
        {from_the_manual(word)}
        while [[ -n $(squeue -h) ]]; do sleep 0.2; done"""
    result = cluster.run(line).succeeded()
    assert "Not requeueing" in result.output
    assert (batches(result), weights(result)) == (60, 2 * in_peace(cluster, 1))


@pytest.mark.parametrize(
    ("line", "how", "more", "most_batches"),
    [
        pytest.param("{}", "kill $OWN_PID", {}, 30, id="sigterm"),
        pytest.param("{}", "kill -KILL $OWN_PID", {"EVERY": 4}, 33, id="sigkill", marks=slow),
        pytest.param("srun {}", "kill $OWN_PID", {}, 30, id="in a job", marks=slow),
    ],
)
def test_torchrun_restarts_its_workers(cluster, line, how, more, most_batches):
    env = {"STOP": "1 training 7", "HOW": how, "PAUSE": 0.05, **more}
    result = cluster.run(line.format(f"{TORCHRUN} --max-restarts=1 $RUN"), "resumable.py", env=env).succeeded()
    assert 30 <= batches(result) <= most_batches
    assert weights(result) == in_peace(cluster)
