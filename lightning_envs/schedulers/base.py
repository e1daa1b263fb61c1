"""All that differs between schedulers. An instance of the base class itself stands for no scheduler."""

import signal

from lightning_envs.core.job import Job
from lightning_envs.core.variables import Environ

# Windows has none of these.
USR1, USR2, ALRM = (int(getattr(signal, name, 0)) for name in ("SIGUSR1", "SIGUSR2", "SIGALRM"))
# Some platforms restart a process only if its status looks like a death by a signal.
RESTART_STATUS = 138


class Scheduler:
    """What owns a job and can run it again. Override `read`, and register the class in `lightning_envs.schedulers`.

    Attributes:
        name: The name under which it is registered. It is filled in for you.
        depth: Of the schedulers that claim a process, the deepest owns it. Ours have from 10 to 60.
        warning_signals: What it sends before a job's end, apart from SIGTERM. Any but the first is left alone where
            the script has a handler for it.
        warning_option: How to ask for that warning, for messages.
        requeue_status: An exit status that has the job run again. It is used if `requeue` fails.
    """

    name: str | None = None
    depth: int = 70
    warning_signals: tuple[int, ...] = (USR1,)
    warning_option: str = ""
    requeue_status: int | None = None

    def read(self, environ: Environ) -> Job | None:
        """Describe the job, or return None if this scheduler does not own the process.

        It is called often and on every rank, so it runs no command and calls no server.
        """
        return None

    def end_time(self, job: Job) -> float | None:
        """Ask when the job will be ended, in seconds since the epoch. Infinite if never; None with no answer."""
        return None

    def requeue(self, job: Job) -> str | None:
        """Have the job run again. Return None, or why that failed."""
        return self._why_no_requeue if self.name else "no scheduler owns this process"

    def live_jobs(self, names: list[str]) -> dict[str, bool]:
        """Ask which of the jobs have not ended, and whether each is running now."""
        return {}

    # The rest is for our own schedulers, and may change.

    _why_no_requeue = "the scheduler has no command for that"
    # What the job needs for `requeue_status` to have its effect.
    _status_needs = ""
    # What to type to submit a job with the setting `{}`.
    _submission = ""
    # Said at a resume where a restart looks like a new job of the same name. Script and variables must then match.
    _doubt = ""
    # The variables always tell the attempt.
    _counts_attempts = False
    # Of the variables that are set anew at each attempt.
    _variable_prefixes: tuple[str, ...] = ()
    # Together they are the same in all launches of one attempt, which need not run on the script's host.
    _attempt_variables: tuple[str, ...] = ()

    @property
    def _has_a_command(self) -> bool:
        return type(self).requeue is not Scheduler.requeue

    @property
    def _tries_to_requeue(self) -> bool:
        return self._has_a_command or self.requeue_status is not None

    @property
    def _lists_jobs(self) -> bool:
        return type(self).live_jobs is not Scheduler.live_jobs

    def _why_no_status(self, job: Job) -> str | None:
        """Say why `requeue_status` would not have its effect. Any failure does in place of `RESTART_STATUS`."""
        if job.status_changed_by is None or self.requeue_status in (None, RESTART_STATUS):
            return None
        return f"{job.status_changed_by} would turn the exit status {self.requeue_status}, which requeues it, into 1"

    def _is_volatile(self, variable: str) -> bool:
        return variable.startswith(self._variable_prefixes)

    def _attempt(self, job: Job) -> int | None:
        """Ask which attempt this is. With None, they are counted."""
        return job.attempt or None

    def _start_time(self, job: Job) -> float | None:
        """Ask when this attempt began, in seconds since the epoch."""
        times = self._times_of(job)
        return times and times[1]

    def _times_of(self, job: Job) -> tuple[float, float] | None:
        """Ask when this attempt entered the queue and when it began, in seconds since the epoch."""
        return None

    def _can_be_asked(self) -> bool:
        """Tell whether `live_jobs` means anything on this host."""
        return self._lists_jobs

    def _can_requeue(self, job: Job) -> bool | None:
        """Ask whether the job would be run again. None if that depends on settings that cannot be seen."""
        return None if self._tries_to_requeue else False

    def _cancel(self, job: Job) -> None:
        """End the job, even if one of its hosts does not answer."""

    def _kill_launch(self) -> None:
        """Kill this launch's processes on all hosts, if it has several, but not the job's other work."""

    def _is_preempting(self, job: Job) -> bool:
        """Ask whether the job is in a period of grace, at whose end the scheduler itself will requeue it."""
        return False

    def _will_warn(self, job: Job) -> bool:
        """Ask whether the job is known to get a signal before its end."""
        return False

    def _margin(self, job: Job) -> float | None:
        """Ask how many seconds before its end the job must stop, if it has asked for a warning that will not come."""
        return None

    def _address_of(self, node: str) -> str | None:
        """Look up a node whose name does not resolve."""
        return None

    def _gpus_on_node(self, environ: Environ) -> int | None:
        return None

    def _binds_gpus(self, environ: Environ) -> bool:
        """Tell whether each task is shown only its share of the node's GPUs."""
        return False
