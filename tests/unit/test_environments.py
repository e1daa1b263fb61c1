"""The classes, in each of the ways that Lightning takes them."""

import copy
import os
import pickle
import signal
import socket
import sys
from datetime import timedelta
from importlib import import_module
from importlib.metadata import entry_points

import pytest
import pytorch_lightning as pl
from pytorch_lightning.plugins.environments import LightningEnvironment

import lightning_envs
from lightning_envs import LaunchError, SlurmNodelistEnvironment
from tests.unit.environs import bagua, batch, enter, hydra, openmpi, preset, srun, torchrun, without

LAUNCHES = {
    "slurm": ("SlurmNodelistEnvironment", srun(rank=3)),
    "openmpi": ("OpenMPIEnvironment", openmpi()),
    "mpich": ("MPICHEnvironment", hydra()),
    "torchelastic": ("TorchElasticAnchorEnvironment", torchrun()),
    "bagua": ("BaguaEnvironment", bagua()),
    "preset": ("PresetEnvironment", preset()),
}


def environment_of(runner):
    return (getattr(runner, "_accelerator_connector", None) or runner._connector).cluster_environment


@pytest.mark.parametrize("name", LAUNCHES)
def test_found_by_itself(build, name):
    class_name, environ = LAUNCHES[name]
    enter(environ)
    classes = {entry.name: entry.load() for entry in entry_points(group="lightning_envs.environments")}
    assert type(build().strategy.cluster_environment) is classes[name] is getattr(lightning_envs, class_name)
    assert [other for other, cls in classes.items() if cls.detect()] == [name]


@pytest.mark.parametrize("way", ["plugins", "strategy"])
def test_passed_under_another_launcher(build, way):
    enter({**srun((1, 1)), **torchrun()})
    environment = SlurmNodelistEnvironment(requeue_signal=signal.SIGHUP)
    strategies = import_module(build.__module__.rsplit(".", 2 if "Trainer" in build.__name__ else 1)[0] + ".strategies")
    said = (
        {"plugins": [environment]}
        if way == "plugins"
        else {"strategy": strategies.DDPStrategy(cluster_environment=environment)}
    )
    runner = build(**said)
    assert runner.strategy.cluster_environment is environment
    assert (runner.global_rank, runner.world_size, environment.requeue_signal) == (3, 4, signal.SIGHUP)


def test_passed_with_no_launcher_runs_a_local_job(build):
    assert build(plugins=[SlurmNodelistEnvironment()]).world_size == 1
    assert build(plugins=[SlurmNodelistEnvironment()], devices=2).world_size == 2


def test_passed_outweighs_an_escape():
    enter(srun(rank=3, SLURM_JOB_NAME="interactive"))
    assert pl.Trainer(plugins=[SlurmNodelistEnvironment()]).global_rank == 3


@pytest.mark.parametrize("fabric", ["lightning_fabric", "lightning.fabric"])
def test_taken_for_a_slurm_environment(fabric):
    enter(srun())
    environment = SlurmNodelistEnvironment()
    assert isinstance(environment, import_module(f"{fabric}.plugins.environments").SLURMEnvironment)
    assert (environment.auto_requeue, environment.requeue_signal) == (True, signal.SIGUSR1)
    assert (environment.job_id(), environment.job_name()) == (77, "train")


def test_taken_for_a_torchelastic_environment():
    assert isinstance(lightning_envs.TorchElasticAnchorEnvironment(), pl.plugins.environments.TorchElasticEnvironment)


@pytest.mark.parametrize("given", [signal.SIGTERM, "nonsense", 999])
def test_bad_requeue_signal(given):
    with pytest.raises(LaunchError, match="requeue_signal="):
        SlurmNodelistEnvironment(requeue_signal=given)


def test_a_pickled_environment_describes_the_process_that_loads_it():
    enter(srun(rank=0))
    trainer = pl.Trainer(plugins=[SlurmNodelistEnvironment(auto_requeue=False)])
    stored = pickle.dumps(trainer.strategy.cluster_environment)
    enter(srun(rank=3))
    loaded = pickle.loads(stored)
    assert (loaded.global_rank(), loaded.node_rank(), loaded.auto_requeue) == (3, 1, False)


def test_a_trainer_can_be_copied():
    enter(srun(rank=3))
    assert pickle.loads(pickle.dumps(copy.deepcopy(pl.Trainer()))).global_rank == 3


def test_building_opens_no_socket_and_exports_nothing(monkeypatch):
    enter(srun(rank=3, MASTER_ADDR="gpu08", MASTER_PORT=1234))
    before = dict(os.environ)
    monkeypatch.setattr(socket, "socket", None)
    environment = pl.Trainer().strategy.cluster_environment
    environment.set_global_rank(0)
    environment.set_world_size(9)
    environment.teardown()
    assert (environment.main_address, environment.main_port) == ("gpu08", 1234)
    assert (environment.global_rank(), environment.world_size()) == (3, 4)
    assert dict(os.environ) == before


def test_validate_settings():
    enter(bagua())
    lightning_envs.BaguaEnvironment().validate_settings(num_devices=2, num_nodes=2)
    for devices, nodes in [(4, 2), (2, 1), (2, 4)]:
        with pytest.raises(LaunchError):
            lightning_envs.BaguaEnvironment().validate_settings(num_devices=devices, num_nodes=nodes)


def test_service_port():
    with pytest.raises(LaunchError, match="BAGUA_SERVICE_PORT is not set"):
        _ = lightning_envs.BaguaEnvironment().service_port
    enter(bagua())
    assert lightning_envs.BaguaEnvironment().service_port == 29501


@pytest.mark.parametrize(("minutes", "variable", "seconds"), [(1, "", 1800), (60, "", 3600), (60, "5", 5)])
def test_the_strategys_timeout_counts_if_longer(minutes, variable, seconds):
    enter(srun(LIGHTNING_ENVS_TIMEOUT=variable))
    trainer = pl.Trainer(strategy=pl.strategies.DDPStrategy(timeout=timedelta(minutes=minutes)))
    assert trainer.strategy.cluster_environment._deadline().seconds == seconds


@pytest.mark.parametrize("namespace", ["pytorch_lightning", "lightning.pytorch"])
def test_from_a_lightning_cli_config(namespace, tmp_path, monkeypatch):
    enter(srun(rank=3))
    (tmp_path / "config.yaml").write_text(
        "trainer:\n  plugins:\n  - class_path: lightning_envs.SlurmNodelistEnvironment\n"
        "    init_args: {requeue_signal: SIGUSR2}\n"
    )
    monkeypatch.setattr(sys, "argv", ["train.py", "--config", "config.yaml"])
    model = import_module(f"{namespace}.demos.boring_classes").BoringModel
    cli = import_module(f"{namespace}.cli").LightningCLI(model, run=False, seed_everything_default=False)
    assert (cli.trainer.global_rank, cli.trainer.strategy.cluster_environment.requeue_signal) == (3, signal.SIGUSR2)
    assert "class_path: lightning_envs.SlurmNodelistEnvironment" in cli.parser.dump(cli.config)


LEFT_TO_LIGHTNING = {
    "no launcher": ({}, "LightningEnvironment"),
    "off": (srun((1, 1), SLURM_NTASKS_PER_NODE=1, LIGHTNING_ENVS="OFF"), "SLURMEnvironment"),
    "recipe": ({"NODE_RANK": "1", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"}, "LightningEnvironment"),
    "recipe in a pod": (preset(NODE_RANK=1), "LightningEnvironment"),
    "recipe through srun bash": (srun((1, 1), rank=1, SLURM_JOB_NAME="bash", NODE_RANK=1), "LightningEnvironment"),
    "part of torchrun's variables": (without(torchrun(), "MASTER_PORT"), "TorchElasticEnvironment"),
    "job named interactive": (srun(SLURM_JOB_NAME="interactive"), "LightningEnvironment"),
    "SLURM_NTASKS deleted": (without(srun(), "SLURM_NTASKS"), "LightningEnvironment"),
}


@pytest.fixture
def _no_mpi4py(monkeypatch):
    """Stock detection would start MPI in the test process."""
    for fabric in ("lightning_fabric", "lightning.fabric"):
        monkeypatch.setattr(import_module(f"{fabric}.plugins.environments.mpi"), "_MPI4PY_AVAILABLE", False)


def assert_stock(runner, class_name):
    assert type(environment_of(runner)).__name__ == class_name
    assert not any(type(callback).__name__ == "Preemption" for callback in getattr(runner, "callbacks", []))
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


@pytest.mark.usefixtures("_no_mpi4py")
@pytest.mark.parametrize(("environ", "class_name"), LEFT_TO_LIGHTNING.values(), ids=LEFT_TO_LIGHTNING)
def test_left_to_lightning(build, environ, class_name):
    enter(environ)
    before = dict(os.environ)
    runner = build()
    assert_stock(runner, class_name)
    assert (runner.world_size, dict(os.environ)) == (1, before)


def test_xla_is_left_to_lightning():
    enter(srun())
    # Under our rules, this would be a LaunchError about the strategy.
    with pytest.raises(ModuleNotFoundError, match="xla"):
        pl.Trainer(accelerator="tpu", strategy="ddp_spawn")


def test_a_foreign_environment_is_left_to_lightning():
    enter(srun(MASTER_PORT="bad"))
    trainer = pl.Trainer(plugins=[LightningEnvironment()], devices=3, num_nodes=5)
    assert_stock(trainer, "LightningEnvironment")
    assert trainer.world_size == 15


def test_independent_processes_are_jobs_of_their_own(build):
    enter(srun(rank=3, LIGHTNING_ENVS="independent"))
    assert (build().world_size, build(devices=2).global_rank, build(devices=2).world_size) == (1, 0, 2)


def test_a_callback_is_added_only_inside_slurm():
    def names(**said):
        return [type(callback).__name__ for callback in pl.Trainer(**said).callbacks]

    enter(torchrun())
    assert "Preemption" not in names()
    enter(batch())
    assert "Preemption" in names()
    assert "Preemption" not in names(plugins=[SlurmNodelistEnvironment(auto_requeue=False)])
