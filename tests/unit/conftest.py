import importlib
import subprocess
import sys

import pytest


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch", "lightning_fabric", "lightning.fabric"])
def build(request):
    """Each of the four classes that take `devices` and `num_nodes`."""
    package = importlib.import_module(request.param)
    return getattr(package, "Fabric", None) or package.Trainer


@pytest.fixture
def mock_gpus(monkeypatch):
    def mock(count):
        for package in ("lightning_fabric", "pytorch_lightning", "lightning.fabric", "lightning.pytorch"):
            monkeypatch.setattr(
                importlib.import_module(f"{package}.accelerators.cuda"), "num_cuda_devices", lambda: count
            )

    return mock


@pytest.fixture(autouse=True)
def _no_gpus(mock_gpus):
    mock_gpus(0)


@pytest.fixture
def python():
    """Run source in a new interpreter, for what depends on the order of imports."""

    def run(source, *arguments):
        done = subprocess.run([sys.executable, "-c", source, *arguments], capture_output=True, text=True, timeout=180)
        assert done.returncode == 0, done.stderr
        return done

    return run
