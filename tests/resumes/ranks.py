"""Run tests/scripts/resumable.py as the ranks of a Slurm job, on this host and with no cluster."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.cluster.harness import TESTS
from tests.unit.environs import batch


@dataclass
class Attempt:
    reports: list
    log: str

    @property
    def results(self):
        return sorted((r["rank"], r["weights"], r["metrics"]) for r in self.reports if "weights" in r)

    def samples(self, epoch):
        return [sample for r in self.reports if r.get("epoch") == epoch for sample in r["samples"]]


def launch(ranks, *, folder="ours", stop=None, trainer=(), run=None, **variables):
    """With `folder="stock"`, under stock Lightning. `run` starts the ranks in place of one torchrun."""
    Path(folder).mkdir(exist_ok=True)
    (reports := Path(folder, "reports").absolute()).unlink(missing_ok=True)
    trainer = {"devices": ranks, "strategy": "ddp" if ranks > 1 else "auto", **dict(trainer)}
    attempt = len(list(Path(folder).glob("attempt-*")))
    Path(folder, f"attempt-{attempt}").touch()
    environ = {
        **os.environ,
        **batch(SLURM_RESTART_COUNT=attempt, SLURM_SUBMIT_DIR=".", **variables),
        "REPORTS": str(reports),
        "TRAINER": json.dumps(trainer),
    }
    environ |= {"OMP_NUM_THREADS": "1", **({"STOP": stop} if stop else {})}
    environ |= {"LIGHTNING_ENVS": "off"} if folder == "stock" else {}
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] * (ranks > 1)
    script = TESTS / "scripts/resumable.py"
    options = {"cwd": folder, "env": environ, "capture_output": True, "text": True, "timeout": 240}
    done = run([script], folder, environ) if run else subprocess.run([sys.executable, *torchrun, script], **options)
    if "HOW" in variables:
        assert done.returncode != 0, done.stderr
    else:
        assert ("Got SIGTERM. Saved step" in done.stderr) if stop else done.returncode == 0, done.stderr
    assert ("Resuming from" in done.stderr) == (attempt > 0), done.stderr
    return Attempt([json.loads(line) for line in reports.read_text().splitlines()], done.stderr)
