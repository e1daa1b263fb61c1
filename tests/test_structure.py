"""What import-linter does not hold: no circles between files, and no launcher's name outside its folder."""

import ast
import graphlib
import inspect
import sys
from configparser import ConfigParser
from importlib import import_module

import pytest

from lightning_envs import Launcher
from lightning_envs.core import plugins
from lightning_envs.integration import patches
from lightning_envs.integration.compat import launching, training
from tests.cluster.harness import ROOT

PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "lightning_envs").rglob("*.py")
}
TREES = {module: ast.parse(path.read_text()) for module, path in PATHS.items()}
LAUNCHERS = plugins.own_classes("lightning_envs.launchers", Launcher)


def imports_of(module):
    """Late imports and those for type checking count too."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in PATHS else node.module for name in names)


def test_no_files_import_each_other_in_a_circle():
    graphlib.TopologicalSorter({module: set(imports_of(module)) for module in PATHS}).prepare()


def test_what_the_code_imports_is_declared():
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    imported = {name.partition(".")[0] for module in PATHS for name in imports_of(module)} - sys.stdlib_module_names
    # These come with pytorch-lightning, or are used only where the script has them.
    others = {"lightning_envs", "lightning_fabric", "lightning", "numpy"}
    declared = setup["options"]["install_requires"].replace("-", "_")
    assert [name for name in imported - others if f"\n{name}" not in declared] == []


def test_only_launchers_and_schedulers_compare_with_their_names():
    found = [
        f"{module}:{node.lineno}"
        for module, tree in TREES.items()
        if not module.startswith(("lightning_envs.launchers", "lightning_envs.schedulers"))
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare | ast.Dict | ast.Subscript)
        and any(isinstance(part, ast.Constant) and part.value in LAUNCHERS for part in ast.walk(node))
    ]
    assert found == []


def test_each_launcher_has_its_entry_point():
    setup = ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert sorted(setup["options.entry_points"][plugins.LAUNCHERS].strip().splitlines()) == sorted(
        f"{name} = {cls.__module__}:{cls.__name__}" for name, cls in LAUNCHERS.items()
    )


@pytest.mark.parametrize("package", ["lightning_fabric", "lightning.fabric", "pytorch_lightning", "lightning.pytorch"])
def test_lightning_still_has_the_private_names_that_we_use(package, monkeypatch):
    """The failure names the one that is gone. Adapt lightning_envs/integration/compat/."""
    import_module(package)
    for module, wrap in [(launching, launching.wrap_launching)] + [(training, training.wrap_training)] * (
        "fabric" not in package
    ):
        monkeypatch.setattr(module, "wrap_all", lambda _, __, paths: [training.lookup(package, path) for path in paths])
        wrap(package, **dict.fromkeys(list(inspect.signature(wrap).parameters)[1:]))
    assert patches.is_attached(package)
