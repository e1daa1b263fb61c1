"""All that differs between schedulers. An instance of the base class itself stands for no scheduler."""

from lightning_envs.core.job import Job
from lightning_envs.core.variables import Environ


class Scheduler:
    name: str | None = None

    def read(self, environ: Environ) -> Job | None:
        """Describe the job, or return None if this scheduler does not own the process. Does no I/O."""
        return None

    def end_time(self, job: Job) -> float | None:
        """Ask when the job will be ended, in seconds since the epoch. None if never, or if there is no answer."""
        return None

    def start_time(self, job: Job) -> float | None:
        """Ask when this attempt began, in seconds since the epoch."""
        return None

    def live_jobs(self, names: list[str]) -> dict[str, bool]:
        """Ask which of the jobs have not ended, and whether each is running now."""
        return {}

    def requeue(self, job: Job) -> str | None:
        """Have the job run again. Return None, or why that failed."""
        return "no scheduler owns this process"

    def address_of(self, node: str) -> str | None:
        """Look up a node whose name does not resolve."""
        return None

    def gpus_on_node(self, environ: Environ) -> int | None:
        return None

    def binds_gpus(self, environ: Environ) -> bool:
        """Tell whether each task is shown only its share of the node's GPUs."""
        return False
