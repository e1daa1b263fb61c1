"""Launchers and environments of outside packages."""

import os
import site
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import pytorch_lightning as pl

import lightning_envs as envs
from lightning_envs import LaunchError, session
from tests.cluster.harness import ROOT
from tests.plugins import acme, from_the_guide, lay_out
from tests.unit.environs import batch, enter, openmpi, preset, srun, torchrun, without

ACME = from_the_guide("python")
COUNTING = ACME.replace("main_address=", 'local_world_size=int(environ["ACME_SIZE"]), main_address=')
FLUX = """
import os
from pytorch_lightning.plugins.environments import LightningEnvironment

class Flux(LightningEnvironment):
    creates_processes_externally = True
    detect = staticmethod(lambda: "FLUX_JOB_ID" in os.environ)
    world_size, global_rank, local_rank = lambda _: 6, lambda _: 5, lambda _: 1
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(module, source, **groups):
        monkeypatch.syspath_prepend(lay_out(tmp_path, module, source, **groups))
        monkeypatch.setattr(session, "_current", session.Session())
        modules.append(module)

    modules = []
    yield install
    for module in modules:
        sys.modules.pop(module, None)


def environment_of(trainer):
    return type(trainer._accelerator_connector.cluster_environment).__name__


def test_known_before_torch_and_before_a_trainer(install, python):
    install("acme_launcher", ACME, launchers={"acme": "Acme"})
    enter(acme())
    source = """
import sys, lightning_envs
print(lightning_envs.current(), "torch" in sys.modules)
import pytorch_lightning as pl
print(pl.utilities.rank_zero_only.rank)
"""
    expected = "Launch(launcher='acme', rank=1, world_size=2, local_rank=1, local_world_size=None) False\n1\n"
    assert python(source).stdout == expected


def test_importing_torch_loads_no_plugin(install, python):
    install("acme_launcher", ACME, launchers={"acme": "Acme"})
    source = "import sys, torch; print({'acme_launcher', 'lightning_envs.core.plugins'} & set(sys.modules))"
    assert python(source).stdout == "set()\n"


@pytest.mark.parametrize("first", ["import pytorch_lightning", "import acme_launcher", "envs.current()"])
def test_a_launcher_whose_module_imports_lightning(install, python, first):
    install("acme_launcher", f"from pytorch_lightning import Trainer\n{COUNTING}", launchers={"acme": "Acme"})
    enter(acme())
    done = python(
        f"import lightning_envs as envs; {first}; import pytorch_lightning as pl\n"
        "rank = pl.utilities.rank_zero_only.rank\n"
        "print(f'{rank:02d}', 41 + rank, not rank, {1: 'one'}[rank], pl.Trainer().global_rank)"
    )
    assert (done.stdout, "broken" in done.stderr) == ("01 42 False one 1\n", False)


@pytest.mark.parametrize("source", ["import missing_package", "raise SystemExit(2)"])
def test_a_module_that_does_not_load_leaves_the_early_rank_a_number(install, python, source):
    install("bad", source, launchers={"bad": "Bad"})
    done = python("import pytorch_lightning as pl; print(type(pl.utilities.rank_zero_only.rank))")
    assert (done.stdout, done.stderr.count("broken entry point 'bad'")) == ("<class 'int'>\n", 1)


@pytest.mark.parametrize(
    ("environ", "launcher"),
    [(batch(), "acme"), (srun(), "acme"), (preset(), "acme"), (openmpi(), "openmpi"), (torchrun(), "torchelastic")],
)
def test_the_default_depth(install, environ, launcher):
    install("acme_launcher", ACME, launchers={"acme": "Acme"})
    enter({**environ, **acme()})
    assert envs.current().launcher == launcher
    enter({"LIGHTNING_ENVS": "ACME"})
    assert envs.current().launcher == "acme"


RIVALS = f"""{ACME}
class Deep(Acme):
    depth = 65

class Other(Acme):
    def read(self, environ):
        return Launch(rank=0, world_size=3, local_rank=0) if "OTHER" in environ else None
"""


@pytest.mark.parametrize("name", ["aaa", "zzz"])
def test_the_depth_decides_and_not_the_name(install, name):
    install("rivals", RIVALS, launchers={"acme": "Acme", name: "Deep"})
    enter({**torchrun(), **acme()})
    assert envs.current().launcher == name


def test_launchers_of_one_depth_that_disagree(install):
    install("rivals", RIVALS, launchers={"acme": "Acme", "other": "Other"})
    enter(acme(OTHER=1))
    with pytest.raises(LaunchError, match=r"(?s)'acme', rank=1.*'other', rank=0.*LIGHTNING_ENVS=acme"):
        envs.current()


def test_an_outside_launcher_keeps_a_name_that_is_ours_too(install):
    install("acme_launcher", COUNTING, launchers={"bagua": "Acme"})
    enter(acme())
    assert (envs.current().launcher, environment_of(pl.Trainer())) == ("bagua", "LaunchEnvironment")


def test_a_launcher_of_the_same_name_is_not_lost(install):
    install("acme_launcher", ACME, launchers={"openmpi": "Acme"})
    enter(openmpi(rank=1))
    assert (envs.current().rank, environment_of(pl.Trainer())) == (1, "OpenMPIEnvironment")


OWN_RECORD = """
from dataclasses import dataclass
from lightning_envs import Launch, Launcher

@dataclass(frozen=True, kw_only=True, slots=True)
class Record(Launch):
    queue: str

    def __bool__(self):
        return self.rank == 0

class Acme(Launcher):
    def read(self, environ):
        return Record(rank=1, world_size=2, local_rank=1, queue="short")
"""


def test_a_launcher_may_have_its_own_kind_of_record(install):
    install("acme_launcher", OWN_RECORD, launchers={"acme": "Acme"})
    assert (envs.current().launcher, envs.current().rank, envs.current().queue) == ("acme", 1, "short")


def test_one_task_on_each_node_becomes_one_for_each_device(install):
    source = ACME.replace("main_address=", "local_world_size=1, node_rank=1, num_nodes=2, main_address=")
    install("acme_launcher", source, launchers={"acme": "Acme"})
    enter(acme(local_rank=0))
    trainer = pl.Trainer(devices=3)
    assert (trainer.global_rank, trainer.world_size) == (3, 6)


BROKEN = f"""{COUNTING}
class Crashes(Launcher):
    def read(self, environ):
        return environ["CRASHES_RANK"]

class NeedsArguments(Launcher):
    def __init__(self, site):
        pass

class Shallow(Launcher):
    depth = "low"
    read = Acme.read

class Misspelt(Launcher):
    raed = Acme.read

class ShowsNone(Acme):
    shown_variables = None

class NoLauncher:
    pass
"""


@pytest.mark.parametrize(
    "target", ["Missing", "Crashes", "NeedsArguments", "Shallow", "Misspelt", "ShowsNone", "NoLauncher"]
)
def test_a_broken_plugin_gives_one_warning_and_the_rest_go_on(install, target):
    install("broken", BROKEN, launchers={"acme": "Acme", "bad": target})
    enter(acme())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert (envs.current().launcher, pl.Trainer().global_rank, pl.Trainer().world_size) == ("acme", 1, 2)
    assert sum("broken entry point 'bad'" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    ("environ", "cause"),
    [(without(acme(), "ACME_SIZE"), "ACME_SIZE"), (acme("one"), "'one'"), (acme(ACME_HEAD="a:1"), "main_address")],
)
def test_a_broken_launch_is_an_error_and_not_a_lone_process(install, environ, cause):
    install("acme_launcher", ACME, launchers={"acme": "Acme"})
    enter(environ)
    with pytest.raises(LaunchError, match=f"(?s)'acme' could not read .*{cause}.*acme_launcher:Acme"):
        pl.Trainer()


def test_errors_use_the_launchers_words(install):
    source = COUNTING.replace("    def read", '    tasks_option = "`acme-run -n {}`"\n\n    def read')
    install("acme_launcher", source, launchers={"acme": "Acme"})
    enter(acme())
    with pytest.raises(LaunchError, match=r"(?s)acme started 2 tasks.*`acme-run -n 4`"):
        pl.Trainer(devices=4)


@pytest.mark.parametrize(("name", "prefix"), [("acme", "ACME"), ("acme-run", "ACME_RUN")])
def test_a_launchers_own_variables_do_not_change_the_run_id(install, name, prefix):
    def run_id(attempt, step, seed):
        session._current = session.Session()
        own = {key.replace("ACME", prefix): value for key, value in acme(0, 1, 0, ACME_JOB=step).items()}
        enter({**batch(SLURM_RESTART_COUNT=attempt, SEED=seed), **own})
        return envs.run_id()

    install("acme_launcher", ACME.replace("ACME", prefix), launchers={name: "Acme"})
    first, second = run_id(0, step=1, seed=1), run_id(0, step=2, seed=2)
    assert run_id(1, step=3, seed=2) == second != first


@pytest.mark.parametrize("base", ["lightning_envs.PresetEnvironment", "Flux"])
def test_the_trainer_gets_the_class_of_the_launchers_name(install, base):
    source = f"import lightning_envs\n{FLUX}\n{COUNTING}\nclass Own({base}):\n    pass"
    install("acme_launcher", source, launchers={"acme": "Acme"}, environments={"acme": "Own"})
    enter(acme())
    trainer = pl.Trainer()
    assert (environment_of(trainer), trainer.num_devices) == ("Own", 2)


@pytest.mark.parametrize("name", ["flux", "slurm"])
def test_an_environment_without_a_launcher_comes_first(install, build, name):
    def chosen(**variables):
        enter(variables)
        runner = build()
        return type((getattr(runner, "_accelerator_connector", None) or runner._connector).cluster_environment).__name__

    install("flux_env", FLUX, environments={name: "Flux"})
    enter(srun())
    assert chosen() == "SlurmNodelistEnvironment"
    assert chosen(FLUX_JOB_ID="1") == chosen(LIGHTNING_ENVS=name) == "Flux"
    assert chosen(LIGHTNING_ENVS="preset", **preset()) == "PresetEnvironment"


def test_an_environment_that_is_asked_for_must_detect(install):
    install("flux_env", FLUX, environments={"flux": "Flux", "bad": "Missing"})
    enter(srun())
    with pytest.warns(UserWarning, match="broken entry point 'bad'"):
        assert pl.Trainer().world_size == 4
    enter({"LIGHTNING_ENVS": "flux"})
    with pytest.raises(LaunchError, match="did not detect its launcher"):
        pl.Trainer()


def test_the_helpers_are_not_silently_wrong_under_such_an_environment(install, python):
    install("flux_env", FLUX, environments={"flux": "Flux"})
    enter({"FLUX_JOB_ID": "1"})
    assert (envs.current().launcher, envs.shard()) == ("flux", (5, 6))
    with pytest.warns(UserWarning, match="'flux' has 6 ranks, but share"):
        envs.share("a", int)
    done = python("import sys, lightning_envs; lightning_envs.current(); print('torch' in sys.modules)")
    assert (done.stdout, "the environment 'flux' may know better" in done.stderr) == ("False\n", True)


def test_our_launcher_of_the_same_name_does_not_refuse_such_an_environments_launch(install):
    install("flux_env", FLUX, environments={"flux": "Flux"})
    enter({"FLUX_JOB_ID": "1", "FLUX_TASK_RANK": "5", "FLUX_JOB_SIZE": "6"})
    with pytest.warns(UserWarning, match="left to the registered environment 'flux'|has 6 ranks"):
        assert (envs.share("a", int), bool(envs.run_id()), environment_of(pl.Trainer())) == (0, True, "Flux")


def test_a_class_that_learns_its_size_from_the_trainer_hides_no_launcher(install):
    install("flux_env", FLUX.rpartition("    world_size")[0], environments={"lsf": "Flux"})
    enter({"FLUX_JOB_ID": "1", **preset(rank=1)})
    assert envs.current().rank == 1
    enter({"LIGHTNING_ENVS": "lsf"})
    assert envs.current().rank == 1


def test_a_class_that_cannot_tell_the_rank_is_named(install):
    install("flux_env", FLUX.replace("lambda _: 6", "lambda _: os.environ['SIZE']"), environments={"flux": "Flux"})
    enter({"FLUX_JOB_ID": "1"})
    with pytest.warns(UserWarning, match="cannot tell this process's rank .KeyError.'SIZE'"):
        envs.current()


def test_our_classes_come_from_their_entry_points(monkeypatch):
    monkeypatch.setitem(vars(envs), "SlurmNodelistEnvironment", envs.PresetEnvironment)
    enter(srun())
    assert environment_of(pl.Trainer()) == "PresetEnvironment"


def test_only_on_pythonpath(tmp_path):
    (packages := tmp_path / "packages").mkdir()
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if "lightning_envs" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    (packages / "lightning_envs").symlink_to(ROOT / "lightning_envs")
    source = """
import importlib.metadata, lightning_envs, pytorch_lightning as pl
assert not importlib.metadata.entry_points(group="lightning_envs.launchers")
lightning_envs.install()
environment = pl.Trainer().strategy.cluster_environment
from lightning_fabric.plugins.environments import SLURMEnvironment
is_slurm = isinstance(environment, SLURMEnvironment)
print(type(environment).__name__, environment.global_rank(), is_slurm)
"""
    environ = {**os.environ, **srun(rank=3), "PYTHONPATH": str(packages)}
    done = subprocess.run(
        [sys.executable, "-S", "-c", source], env=environ, capture_output=True, text=True, timeout=180
    )
    assert done.stdout == "SlurmNodelistEnvironment 3 True\n", done.stderr
