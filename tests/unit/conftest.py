import importlib
import socket
import subprocess
import sys

import pytest

from tests.unit.environs import preset
from tests.unit.forked import FORK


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


@pytest.fixture
def by_hand():
    """Makes the variables of a forked rank. None of those outlives the test."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    yield lambda rank, size, **more: preset(rank, size, **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, **more})
    for process in FORK.active_children():
        process.kill()
