"""What a program written against a release may use. Rows are added here, and never changed."""

import dataclasses
import inspect
import json
import re
import subprocess
import sys
from configparser import ConfigParser
from importlib.metadata import EntryPoint

import pytest

import lightning_envs
from tests.cluster.harness import ROOT
from tests.unit.environs import enter, srun

SIGNATURES = {
    "BaguaEnvironment": "()",
    "Launcher.read": "(self, environ)",
    "MPICHEnvironment": "()",
    "OpenMPIEnvironment": "()",
    "PresetEnvironment": "()",
    "Scheduler.end_time": "(self, job)",
    "Scheduler.live_jobs": "(self, names)",
    "Scheduler.read": "(self, environ)",
    "Scheduler.requeue": "(self, job)",
    "SlurmNodelistEnvironment": "(auto_requeue=True, requeue_signal=None)",
    "SlurmNodelistEnvironment.job_id": "()",
    "SlurmNodelistEnvironment.job_name": "()",
    "TorchElasticAnchorEnvironment": "()",
    "TorchElasticAnchorEnvironment.create_anchor": "(self, value, name='run')",
    "TorchElasticAnchorEnvironment.read_anchor": "(self, name='run', timeout=None)",
    "current": "()",
    "expand_hostlist": "(text)",
    "init_process_group": "(backend=None, *, quiet=False, seed=None, timeout=None)",
    "install": "()",
    "rank_and_world_size": "()",
    "run_dir": "(root)",
    "run_id": "()",
    "shard": "()",
    "share": "(name, make, *, scope='job', keep_in=None, timeout=None)",
    "use_spawn": "()",
    "should_stop": "()",
    "requeue": "()",
    "worker_id_and_count": "()",
}
SOURCES = sorted((ROOT / "lightning_envs").rglob("*.py"))


def test_public_names():
    assert sorted(lightning_envs.__all__) == sorted(
        {"Job", "Launch", "Launcher", "LaunchError", "LaunchTimeout", *(name.partition(".")[0] for name in SIGNATURES)}
    )
    assert issubclass(lightning_envs.LaunchError, RuntimeError)
    assert {lightning_envs.LaunchError, TimeoutError} <= set(lightning_envs.LaunchTimeout.__mro__)


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    target = lightning_envs
    for part in name.split("."):
        target = getattr(target, part)
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(target).parameters.values()]
    assert str(inspect.Signature(parameters)) == SIGNATURES[name]


def test_the_reference_has_every_name_and_variable():
    reference = (ROOT / "docs/reference.md").read_text()
    variables = {name for path in SOURCES for name in re.findall(r"LIGHTNING_ENVS\w*[A-Z]", path.read_text())}
    assert [name for name in [*lightning_envs.__all__, *variables] if f"`{name}" not in reference] == []


def test_the_record_of_current():
    enter(srun(rank=3))
    fields = {"launcher": "slurm", "rank": 3, "world_size": 4, "local_rank": 1, "local_world_size": 2}
    assert fields.items() <= dataclasses.asdict(lightning_envs.current()).items()


ENTRY_POINTS = """
console_scripts lightning-envs lightning_envs.__main__:main
torch.backends lightning_envs lightning_envs.integration.hook:autoload
lightning_envs.environments slurm lightning_envs:SlurmNodelistEnvironment
lightning_envs.environments openmpi lightning_envs:OpenMPIEnvironment
lightning_envs.environments mpich lightning_envs:MPICHEnvironment
lightning_envs.environments torchelastic lightning_envs:TorchElasticAnchorEnvironment
lightning_envs.environments bagua lightning_envs:BaguaEnvironment
lightning_envs.environments preset lightning_envs:PresetEnvironment
pytorch_lightning.callbacks_factory lightning_envs lightning_envs.preemption:callbacks_for_pytorch_lightning
lightning.pytorch.callbacks_factory lightning_envs lightning_envs.preemption:callbacks_for_lightning
"""


@pytest.mark.parametrize("row", ENTRY_POINTS.strip().splitlines())
def test_entry_points_keep_their_targets(row):
    """An editable install keeps its old metadata, and `import torch` fails if a target is gone."""
    group, name, target = row.split()
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert f"{name} = {target}" in setup["options.entry_points"][group].splitlines()
    assert callable(EntryPoint(name, target, group).load())


@pytest.mark.parametrize("name", ["auto", "off", "slurm"])
def test_modes_that_follow_the_step(name):
    enter(srun(rank=3, LIGHTNING_ENVS=name))
    assert lightning_envs.current().rank == 3


@pytest.mark.parametrize("name", ["openmpi", "mpich", "torchelastic", "bagua", "preset"])
def test_modes_that_insist_on_a_launcher(name):
    enter(srun(rank=3, LIGHTNING_ENVS=name))
    with pytest.raises(lightning_envs.LaunchError, match=f"{name} did not start this process"):
        lightning_envs.current()


def test_the_other_variables():
    enter({"LIGHTNING_ENVS_RUN_ID": "mine", "WORKER": "1", "NUM_WORKERS": "2"})
    assert (lightning_envs.run_id(), lightning_envs.worker_id_and_count()) == ("mine", (1, 2))
    enter({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"})
    enter({"LIGHTNING_ENVS_TIMEOUT": "0.1"})
    with pytest.raises(lightning_envs.LaunchTimeout, match=r"within 0.1 s: at 127.0.0.1:1,"):
        lightning_envs.share("a", int)


def doctor():
    command = [sys.executable, "-m", "lightning_envs", "doctor", "--json"]
    return json.loads(subprocess.run(command, capture_output=True, text=True, timeout=180).stdout)


def test_the_keys_of_doctors_json():
    report = doctor()
    assert report.keys() >= {
        *("ok", "launcher", "reason", "world_size", "num_nodes", "address", "port", "address_source", "backend"),
        *("all_reduce_ms", "versions", "variables", "ranks", "warnings", "trainer"),
    }
    assert report["ranks"][0].keys() >= {
        *("rank", "host", "local_rank", "node_rank", "cpus", "host_cpus", "cores", "gpu", "visible_gpus", "versions"),
        *("name_is_loopback", "hook_loaded"),
    }
    assert report["trainer"].keys() == {"accelerator", "devices", "num_nodes", "strategy"}
    enter({"LIGHTNING_ENVS": "nonsense"})
    assert doctor().keys() >= {"ok", "host", "error", "ranks", "variables"}
