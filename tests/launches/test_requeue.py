"""Real requeues on real Slurm: no step lost, none repeated."""

import json

import pytest

from tests.launches.test_training import require_torchrun_option

TO_THE_STEPS = "scancel --signal=USR1 $SLURM_JOB_ID"
TO_THE_BATCH_SHELL = "scancel --batch --signal=USR1 $SLURM_JOB_ID"
TO_ITSELF = "kill -USR1 $OWN_PID"
TORCHRUN = (
    "srun torchrun --nnodes=2 --nproc-per-node=1 --rdzv-backend=c10d --rdzv-endpoint=gpu08:29400 "
    "--signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 --no-python $RUN"
)
slow = pytest.mark.slow


def steps_of(result, rank=0, task=None):
    return [r for r in result.reports if "step" in r and r["rank"] == rank and r["task"] == task]


def assert_resumed_exactly(result, ranks, task=None, batches_a_step=1, first_start=range(10, 40)):
    for rank in range(ranks):
        steps = steps_of(result, rank, task)
        assert [r["step"] for r in steps] == sorted([*range(40)] * batches_a_step), result.output
        assert sum(r["start"] == 0 for r in steps) // batches_a_step in first_start, result.output
    assert {r["start"] for r in result.reports if "finished" in r} == {1}, "the code after fit ran too soon"
    assert "DataLoader worker" not in result.output.replace("DataLoader will create", "")


@pytest.mark.parametrize(
    ("options", "command", "ranks", "env"),
    [
        pytest.param("-n1", "srun $RUN", 1, {"SIGNAL": TO_THE_STEPS}, id="one-rank"),
        pytest.param(
            "-n1",
            "srun $RUN",
            2,
            {"SIGNAL": TO_ITSELF, "WARM_UP": 1, "TRAINER": '{"devices": 2}'},
            id="after-another-fit",
            marks=slow,
        ),
        pytest.param("-N2 -n2", "srun $RUN", 2, {"SIGNAL": TO_THE_STEPS}, id="two-nodes", marks=slow),
        pytest.param("-N2 -n2", "srun $RUN", 2, {"SIGNAL": TO_ITSELF, "SIGNAL_RANK": 1}, id="signal-to-one-rank"),
        pytest.param(
            "-n1", "exec $RUN", 2, {"SIGNAL": TO_THE_BATCH_SHELL, "TRAINER": '{"devices": 2}'}, id="no-srun", marks=slow
        ),
        pytest.param("-N2 -n2", TORCHRUN, 2, {"SIGNAL": TO_THE_STEPS}, id="torchrun", marks=slow),
        pytest.param(
            "-N2 -n2",
            "exec mpirun.openmpi --bind-to none $RUN",
            2,
            {"SIGNAL": TO_THE_BATCH_SHELL},
            id="mpirun",
            marks=slow,
        ),
        pytest.param("-N2 -n2", "exec mpiexec.hydra $RUN", 2, {"SIGNAL": TO_THE_BATCH_SHELL}, id="mpiexec", marks=slow),
        pytest.param(
            "-n1", "srun $RUN", 1, {"SIGNAL": TO_THE_STEPS, "WORKERS": "spawn"}, id="spawned-workers", marks=slow
        ),
        pytest.param(
            "-N2 -n2", "srun $RUN", 4, {"SIGNAL": TO_THE_STEPS, "TRAINER": '{"devices": 2}'}, id="siblings", marks=slow
        ),
        pytest.param(
            "-N2 -n2", "srun $RUN", 2, {"SIGNAL": "scontrol requeue $SLURM_JOB_ID"}, id="requeued-by-slurm", marks=slow
        ),
    ],
)
def test_resumes_from_its_next_step(cluster, options, command, ranks, env):
    if "torchrun" in command:
        require_torchrun_option("--signals-to-handle")
    result = cluster.run(f'sbatch-requeued {options} --wrap "{command}"', "preemptible.py", env=env).succeeded()
    assert_resumed_exactly(result, ranks)


@slow
def test_array_tasks_in_one_folder_keep_apart(cluster):
    env = {"SIGNAL": "scancel --signal=USR1 ${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"}
    result = cluster.run('sbatch-requeued --array=0-1 --wrap "srun $RUN"', "preemptible.py", env=env).succeeded()
    for task in "01":
        assert_resumed_exactly(result, 1, task)
    assert len(list(cluster.folder.glob("requeue_checkpoints/*"))) == 2


@pytest.mark.core
def test_accumulation_and_the_order_of_a_stateful_loader(cluster):
    env = {"SIGNAL": TO_THE_STEPS, "STATEFUL": 1, "TRAINER": json.dumps({"accumulate_grad_batches": 2})}
    line = 'sbatch-requeued -N2 -n2 --wrap "srun $RUN"'
    interrupted = cluster.run(line, "preemptible.py", env=env).succeeded()
    assert_resumed_exactly(interrupted, 2, batches_a_step=2)
    whole = cluster.run("SLURM_RESTART_COUNT=1 mpiexec.hydra -n 2 $RUN", "preemptible.py", env=env).succeeded()
    for rank in range(2):
        assert [r["samples"] for r in steps_of(interrupted, rank)] == [r["samples"] for r in steps_of(whole, rank)]


@slow
def test_signal_while_the_trainer_sets_up(cluster):
    env = {"SIGNAL": TO_THE_STEPS, "IN_SETUP": 1}
    result = cluster.run('sbatch-requeued -N2 -n2 --wrap "srun $RUN"', "preemptible.py", env=env).succeeded()
    assert_resumed_exactly(result, 2, first_start=[0])


def test_a_cancelled_job_saves_and_stays_cancelled(cluster):
    env = {"SIGNAL": "scancel $SLURM_JOB_ID"}
    result = cluster.run('sbatch-requeued -N2 -n2 --wrap "srun $RUN"', "preemptible.py", env=env)
    result.failed_with("CANCELLED", "Got SIGTERM. Saved step")
    assert {r["start"] for r in result.reports} == {0}
    assert not any("finished" in r for r in result.reports)
    (record,) = cluster.folder.glob("requeue_checkpoints/*/*/latest.json")
    assert json.loads(record.read_text())["global_step"] == len(steps_of(result))


@slow
def test_two_launches_with_one_command_line_keep_apart(cluster):
    """The first runs to its end. The second is pre-empted, and has the first's step id after the requeue."""
    (cluster.folder / "batch").write_text(
        "#!/bin/bash\n"
        '[ -n "$SLURM_RESTART_COUNT" ] || JOB=first SIGNAL=true srun $RUN\n'
        f"JOB=second SIGNAL='{TO_THE_STEPS}' srun $RUN\n"
    )
    result = cluster.run("sbatch-requeued batch", "preemptible.py").succeeded()
    result.reports = [r for r in result.reports if r["job"] == "second"]
    assert_resumed_exactly(result, 1)
