"""The package as users get it: built, installed outside the checkout, used and removed."""

import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.harness import BIN, ROOT, Cluster
from tests.launches.cases import ORDINARY, fault

pytestmark = pytest.mark.slow


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    run("git", "clone", "--quiet", ROOT, folder / "clone")
    # With no options, the wheel is built from the sdist.
    run(sys.executable, "-m", "build", "--outdir", folder / "dist", folder / "clone")
    return {"wheel": next(folder.glob("dist/*.whl")), "git": f"git+file://{folder}/clone"}


def test_twine_accepts_both_files(sources):
    assert (
        run(BIN / "twine", "--no-color", "check", "--strict", *sources["wheel"].parent.iterdir()).count("PASSED") == 2
    )


def make_venv(folder):
    """It borrows torch and Lightning through links, since a download would take several GB."""
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    (folder / "borrowed").mkdir()
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if "lightning_envs" not in entry.name:
            (folder / "borrowed" / entry.name).symlink_to(entry)
    (next(folder.glob("venv/lib/*/site-packages")) / "borrowed.pth").write_text(str(folder / "borrowed"))
    return folder / "venv/bin/python"


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_install_run_and_uninstall(tmp_path, sources, installer, source):
    python = make_venv(tmp_path)

    def call(action, *arguments):
        if installer == "uv":
            return run(BIN / "uv", "pip", action, "--system-certs", "--python", python, *arguments)
        return run(python, "-m", "pip", action, *["--yes"] * (action == "uninstall"), *arguments)

    def files():
        return {path for path in (tmp_path / "venv").rglob("*") if path.name != ".lock"}

    before = files()
    call("install", "--no-deps", sources[source])
    assert (next(tmp_path.glob("venv/lib/*/site-packages")) / "lightning_envs/py.typed").exists()
    assert run(python.with_name("lightning-envs"), "--version").startswith("lightning-envs ")
    assert fault(ORDINARY["slurm-uneven"], Cluster(tmp_path, python)) is None
    if installer == "pip":
        assert "The weights equal the unbroken run's" in run(
            python, shutil.copytree(ROOT / "examples", "e") + "/demo.py"
        )
    call("uninstall", "lightning-envs")
    assert files() == before
    run(python, "-c", "import sys, pytorch_lightning as pl; pl.Trainer(); assert 'lightning_envs' not in sys.modules")
    shutil.rmtree(tmp_path / "borrowed")
