import gc
import multiprocessing
import os
import signal
import tempfile

import hypothesis
import pytest

from lightning_envs import session
from lightning_envs.core import settings
from lightning_envs.runs import membership
from tests.cluster import harness

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
hypothesis.settings.load_profile("seeded")


def forget_everything():
    """Make this process as new."""
    import torch.distributed as dist
    from lightning_utilities.core.rank_zero import rank_zero_only

    if dist.is_initialized():
        dist.destroy_process_group()
    _end_loader_workers()
    old = session.session()
    old.signals.disarm()
    for each in filter(None, (old.watch, old.attempt)):
        each.close()
    old.relay.drop()
    old.finished.clear()
    old.dispensable.clear()
    if old.loop is not None:
        old.loop.guard.close()
    session._current = session.Session()
    # The installed packages are the same, and take a while to scan.
    session._current.plugins.entries = old.plugins.entries
    multiprocessing.current_process()._config.pop(membership.__name__, None)
    os.environ.pop(settings.SHARED, None)
    rank_zero_only.rank = 0


def _end_loader_workers():
    """Left to the garbage collector, each worker of a killed fit would hold up some later test for five seconds."""
    from lightning_envs.resilience.torch_internals import is_loader_iterator

    if multiprocessing.active_children():
        for each in gc.get_objects():
            if is_loader_iterator(type(each)) and hasattr(each, "_shutdown_workers"):
                each._shutdown_workers()


@pytest.fixture(scope="session")
def silent_scheduler(tmp_path_factory):
    """A job that is only variables must not ask a real controller."""
    folder = tmp_path_factory.mktemp("bin")
    for name in ("scontrol", "squeue"):
        (folder / name).write_text("#!/bin/sh\nexit 1\n")
        (folder / name).chmod(0o755)
    return folder


@pytest.fixture(scope="session")
def temporary_files(tmp_path_factory):
    """Killed processes leave folders behind, and the test cluster takes a while over each one in /tmp."""
    return str(tmp_path_factory.mktemp("tmp"))


@pytest.fixture(autouse=True)
def _isolated(request, tmp_path, monkeypatch, silent_scheduler, temporary_files):
    """Give each test a process with no launcher, and take back whatever it exports."""
    before = dict(os.environ)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)}
    for name in before.keys() - harness.without_launchers(before).keys():
        del os.environ[name]
    if "cluster" not in request.fixturenames:
        os.environ["PATH"] = f"{silent_scheduler}{os.pathsep}{os.environ['PATH']}"
        os.environ["TMPDIR"] = temporary_files
        monkeypatch.setattr(tempfile, "tempdir", temporary_files)
    monkeypatch.chdir(tmp_path)
    yield
    forget_everything()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def cluster(tmp_path):
    if reason := harness.why_unavailable():
        skip_outside_ci(reason)
    return harness.Cluster(tmp_path)


def skip_outside_ci(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def pytest_collection_modifyitems(items):
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.cluster)
