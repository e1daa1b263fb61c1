"""The public surface, the private names that we lean on, and the direction of imports."""

import ast
import inspect
import re
from importlib import import_module

import pytest

import lightning_envs
from tests.cluster.harness import ROOT

SIGNATURES = {
    "BaguaEnvironment": "()",
    "MPICHEnvironment": "()",
    "OpenMPIEnvironment": "()",
    "PresetEnvironment": "()",
    "SlurmNodelistEnvironment": "(auto_requeue=True, requeue_signal=None)",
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
    "worker_id_and_count": "()",
}
SOURCES = sorted((ROOT / "lightning_envs").rglob("*.py"))


def test_public_names():
    assert sorted(lightning_envs.__all__) == sorted(
        {"LaunchError", "LaunchTimeout", *(name.partition(".")[0] for name in SIGNATURES)}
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


@pytest.mark.parametrize("package", ["lightning_fabric", "lightning.fabric", "pytorch_lightning", "lightning.pytorch"])
def test_lightning_still_has_the_private_names_that_we_use(package, monkeypatch):
    """The failure names the one that is gone. Adapt lightning_envs/integration/private.py."""
    from lightning_envs.integration import private

    import_module(package)
    monkeypatch.setattr(
        private, "_wrap_all", lambda package, arounds: [private._lookup(package, path) for path in arounds]
    )
    for wrap in [private.wrap_launching] + [private.wrap_training] * ("fabric" not in package):
        wrap(package, **dict.fromkeys(list(inspect.signature(wrap).parameters)[1:]))
    assert package in import_module("lightning_envs.integration.wiring").attached


# Each may import those of earlier rows, and of its own.
LAYERS = [
    "errors log variables launch deadline files values processes fingerprint membership gpus shape",
    "launchers",
    "detection",
    "runs",
    "meeting",
    "sharing sharding plain",
    "environments integration",
    "preemption doctor",
    "__main__ __init__",
]


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT / "lightning_envs")))
def test_imports_point_one_way(path):
    layer_of = {part: number for number, parts in enumerate(LAYERS) for part in parts.split()}
    own = path.relative_to(ROOT / "lightning_envs").parts[0].removesuffix(".py")
    imported = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            imported |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
    ours = {name.split(".")[1] for name in imported if name.startswith("lightning_envs.")}
    assert [part for part in ours if layer_of.get(part, 0) > layer_of[own]] == []
    if own not in ("environments", "integration", "preemption"):
        assert not {name.partition(".")[0] for name in imported} & {
            "lightning",
            "lightning_fabric",
            "pytorch_lightning",
        }
