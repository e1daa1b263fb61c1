"""Train a small model inside another tool, from one task of a Slurm step: `neighbour.py TOOL`."""

import multiprocessing
import os
import subprocess
import sys

import pytorch_lightning as pl
from pytorch_lightning.demos.boring_classes import BoringModel
from reporting import report

IN_A_NEW_INTERPRETER = "import neighbour; neighbour.train()"


def train(*_):
    trainer = pl.Trainer(max_steps=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(BoringModel())
    report(world_size=trainer.world_size, steps=trainer.global_step)
    return 0.0


def pool():
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as workers:
            workers.map(train, [0])


def child():
    subprocess.run([sys.executable, "-c", IN_A_NEW_INTERPRETER], check=True)


def accelerate():
    subprocess.run(["accelerate", "launch", "--cpu", "--num_processes=1", __file__, "train"], check=True)


def optuna():
    from optuna import create_study

    create_study().optimize(train, n_trials=2)


def jupyter():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel()
    try:
        assert client.execute_interactive(IN_A_NEW_INTERPRETER, timeout=120)["content"]["status"] == "ok"
    finally:
        manager.shutdown_kernel(now=True)


def dask():
    from distributed import Client

    with Client(n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
        client.submit(exec, IN_A_NEW_INTERPRETER).result(timeout=120)


def ray():
    from ray import init, tune

    def trial(config):
        exec(IN_A_NEW_INTERPRETER)

    init(num_cpus=1, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=10**8)
    assert not tune.Tuner(trial, param_space={"x": tune.grid_search([1, 2])}).fit().errors


if __name__ == "__main__" and os.environ["SLURM_PROCID"] == "0":
    globals()[sys.argv[1]]()
