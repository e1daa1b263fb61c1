"""Choose the scheduler that owns this process."""

import functools
from importlib.metadata import EntryPoint

from lightning_envs.core import plugins
from lightning_envs.core.errors import LaunchError
from lightning_envs.core.job import Job
from lightning_envs.core.variables import Environ
from lightning_envs.schedulers.base import Scheduler


class Schedulers:
    def __init__(self, installed: plugins.Plugins) -> None:
        self._installed = installed
        # Our own are found by their files as well: there may be no metadata, or that of an older editable install.
        self._own = [_instantiate(name, cls) for name, cls in plugins.own_classes(__package__, Scheduler).items()]

    def all(self) -> list[Scheduler]:
        """The deepest first."""
        return [scheduler for scheduler, _ in self._with_entries()]

    def detect(self, environ: Environ) -> Scheduler:
        for scheduler, entry in self._with_entries():
            try:
                if (job := scheduler.read(environ)) is None:
                    continue
                _check(job)
            except LaunchError:
                # One whose variables are broken is still the one.
                pass
            except Exception as error:
                if entry is None:
                    raise
                self._installed.discard(entry, error)
                continue
            return scheduler
        return Scheduler()

    def _with_entries(self) -> list[tuple[Scheduler, EntryPoint | None]]:
        outside = [
            (scheduler, entry)
            for entry in self._installed.outside[plugins.SCHEDULERS]
            if (scheduler := self._installed.load(entry, "Scheduler", functools.partial(_instantiate, entry.name)))
        ]
        return sorted([*outside, *((each, None) for each in self._own)], key=lambda pair: -pair[0].depth)


def _instantiate(name: str, cls: type[Scheduler]) -> Scheduler:
    scheduler = cls()
    scheduler.name = name.lower()
    if cls.read is Scheduler.read:
        raise TypeError("it does not define read()")
    if not isinstance(scheduler.depth, int):
        raise TypeError(f"its depth is {scheduler.depth!r}, not a whole number")
    if not all(isinstance(number, int) for number in scheduler.warning_signals):
        raise TypeError(f"its warning_signals is {scheduler.warning_signals!r}, not a tuple of signals")
    if scheduler.requeue_status not in (None, *range(1, 256)):
        raise TypeError(f"its requeue_status is {scheduler.requeue_status!r}, not a whole number from 1 to 255")
    return scheduler


def _check(job: object) -> None:
    if not (isinstance(job, Job) and isinstance(job.name, str) and job.name and isinstance(job.attempt, int)):
        raise TypeError(f"read() returned {job!r:.100}, not a Job with a name as text and a whole attempt")
