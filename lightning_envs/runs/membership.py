"""Remember the job that this process has joined.

Joining exports variables, and Lightning deletes one again, so reading them afresh would give another answer.
"""

import contextlib
import multiprocessing
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning_envs.core import variables
from lightning_envs.core.launch import Launch

_ALONE = f"{__name__}.alone"


@dataclass(frozen=True)
class Membership:
    launch: Launch
    run_id: str | None
    exported_port: str | None
    # The launch is the rendezvous's own record.
    has_met: bool


def _inherited() -> dict[str, Any]:
    # multiprocessing hands this dict to forked and spawned children alike, such as DataLoader workers. Unlike a
    # variable, it does not leak into other programs.
    config: dict[str, Any] = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    return config


def remember(launch: Launch, run_id: str | None, *, has_met: bool = False) -> None:
    """Call this once MASTER_PORT is exported. The memory holds for as long as that keeps its value."""
    _inherited()[__name__] = Membership(launch, run_id, variables.text(os.environ, "MASTER_PORT"), has_met)


@contextlib.contextmanager
def training_alone(is_alone: bool) -> Iterator[None]:
    """Tell the data, also in workers that start meanwhile, that its reader has no other ranks."""
    outer, _inherited()[_ALONE] = is_training_alone(), is_alone
    try:
        yield
    finally:
        _inherited()[_ALONE] = outer


def is_training_alone() -> bool:
    return bool(_inherited().get(_ALONE))


def recall() -> Membership | None:
    joined: Membership | None = _inherited().get(__name__)
    if (
        joined is not None
        and joined.exported_port is not None
        and joined.exported_port == variables.text(os.environ, "MASTER_PORT")
    ):
        return joined
    return None
