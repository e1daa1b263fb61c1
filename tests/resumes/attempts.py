"""Run a script in peace under stock Lightning, or with interruptions under ours, in this process."""

import contextlib
import os
import signal
from pathlib import Path

import pytorch_lightning as pl

from tests.conftest import forget_everything
from tests.unit.environs import enter

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False, "logger": False}
HOOKS = (
    *("on_train_epoch_start", "on_train_batch_start", "on_train_batch_end", "on_train_epoch_end"),
    *("on_validation_start", "on_validation_batch_start", "on_validation_end"),
)


class Killed(SystemExit):
    """Stands for SIGKILL: the fit ends where it is, and saves nothing."""


class Clock:
    """Counts the calls of hooks over all attempts, and sends the requeue signal, or kills, at the chosen ones."""

    __slots__ = ("calls", "hooks", "kills", "stops")

    def __init__(self, stops=(), hooks=HOOKS, kills=False):
        self.calls, self.stops, self.hooks, self.kills = 0, set(stops), hooks, kills

    def callback(self):
        return pl.callbacks.LambdaCallback(**dict.fromkeys(self.hooks, self.tick))

    def tick(self, trainer, *_, **__):
        if not trainer.sanity_checking:
            self.calls += 1
            # Before the first save, a kill leaves nothing to go on from.
            if self.calls in self.stops and self.kills and any(Path().rglob("latest.json")):
                raise Killed(137)
            if self.calls in self.stops and not self.kills:
                signal.raise_signal(signal.SIGUSR1)


def restart():
    forget_everything()
    enter({"SLURM_RESTART_COUNT": str(int(os.environ.get("SLURM_RESTART_COUNT", 0)) + 1)})


@contextlib.contextmanager
def inside(folder):
    before = Path.cwd()
    Path(folder).mkdir()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def in_peace(script, clock=None):
    os.environ.update(LIGHTNING_ENVS="off", SLURM_JOB_NAME="bash")
    try:
        with inside("stock"):
            return script((clock or Clock()).callback())
    finally:
        del os.environ["LIGHTNING_ENVS"], os.environ["SLURM_JOB_NAME"]
        forget_everything()


def interrupted(script, clock):
    """Return the script's result and the number of restarts."""
    with inside("ours"):
        for restarts in range(len(clock.stops) + 1):
            with contextlib.suppress(SystemExit):
                return script(clock.callback()), restarts
            restart()
    raise AssertionError("It stopped more often than it was asked to.")
