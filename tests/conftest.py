import os
import signal
import sys

import pytest
from hypothesis import settings

from tests.cluster import harness

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")


def forget_everything():
    """Make this process as new: the package keeps what it has learned for a process's whole life."""
    import multiprocessing

    import torch.distributed as dist
    from lightning_utilities.core.rank_zero import rank_zero_only

    from lightning_envs.api import sharding
    from lightning_envs.core import membership
    from lightning_envs.integration import environments, fit, planning
    from lightning_envs.launchers import detection
    from lightning_envs.rendezvous import roll_call
    from lightning_envs.resilience import signals
    from lightning_envs.runs import handover, identity

    if dist.is_initialized():
        dist.destroy_process_group()
    signals.disarm()
    roll_call._unreported = None
    multiprocessing.current_process()._config.pop(membership.__name__, None)
    os.environ.pop(handover.VARIABLE, None)
    for state in (roll_call._rendezvous, handover._known, sharding._handed_out, environments._anchors_of_lone_process):
        state.clear()
    for state in (fit._fits, fit._finished, signals.received, signals.held_back):
        state.clear()
    for cached in (identity._own, planning._warn_once, handover._own_folder, detection._may_be_in_terminal_shell):
        cached.cache_clear()
    rank_zero_only.rank = 0


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Give each test a process with no launcher, and take back whatever it exports."""
    before = dict(os.environ)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)}
    for name in before.keys() - harness.without_launchers(before).keys():
        del os.environ[name]
    monkeypatch.chdir(tmp_path)
    yield
    if "torch" in sys.modules:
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
