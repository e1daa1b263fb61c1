"""The examples that use other projects. The cluster has no route out, and the trackers run offline."""

import re
import sqlite3

import pytest

from tests.cluster.harness import ROOT

EXAMPLES = ROOT / "examples"
LEARNED = "learned y = 3.00 x + 1.00"


def test_mlflow_holds_one_run_even_after_a_requeue(cluster):
    (cluster.folder / "batch").write_text(
        "#!/bin/bash\nset -e\nsrun $RUN\n"
        'python -c "import sqlite3; '
        "print('runs:', *sqlite3.connect('mlflow.db').execute('select count(*) from runs'))\"\n"
        '[ -n "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; sleep 20; }\n'
    )
    result = cluster.run("sbatch-requeued -N2 -n2 batch", EXAMPLES / "with_mlflow.py", timeout=300).succeeded()
    assert (result.output.count("runs: (1,)"), result.output.count(f"of 2 {LEARNED}")) == (2, 4)
    with sqlite3.connect(cluster.folder / "mlflow.db") as store:
        assert store.execute("select count(*) from metrics where key = 'loss' and step = 0").fetchone() == (2,)


@pytest.mark.parametrize(
    "line", ["srun -N2 -n2 bash -c 'sleep $((2 * SLURM_PROCID)); $RUN'", "$RUN devices=2"], ids=["srun", "children"]
)
def test_hydra_makes_one_folder(cluster, line):
    result = cluster.run(line, EXAMPLES / "with_hydra.py").succeeded()
    assert result.output.count(f"of 2 {LEARNED}") == 2
    (folder,) = (cluster.folder / "outputs").iterdir()
    assert (folder / ".hydra/config.yaml").exists()


def test_wandb_makes_one_run(cluster):
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    result = cluster.run("srun -N2 -n2 $RUN", EXAMPLES / "with_wandb.py", env=env).succeeded()
    (run,) = cluster.folder.glob("wandb/offline-run-*")
    assert re.search(r"-1-[0-9a-f]{8}$", run.name)
    assert result.output.count(f"of 2 {LEARNED}") == 2


@pytest.mark.slow
def test_clearml_makes_one_task(cluster):
    line = "torchrun --standalone --nproc-per-node=2 --no-python $RUN"
    result = cluster.run(line, EXAMPLES / "with_clearml.py", env={"CLEARML_OFFLINE_MODE": 1}).succeeded()
    (task,) = (path.parent.name for path in cluster.folder.glob(".clearml/cache/offline/*/task.json"))
    assert result.stdout.count(f"ClearML task {task}\n") == 2
    assert result.output.count(f"of 2 {LEARNED}") == 2


def test_the_submitit_example(cluster):
    result = cluster.run("$RUN && cat submitit_logs/*.out # calls sbatch", EXAMPLES / "with_submitit.py").succeeded()
    assert result.stdout.count(f"of 2 {LEARNED}") == 2
