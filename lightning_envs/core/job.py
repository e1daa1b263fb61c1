"""The record of what the scheduler said."""

import re
from dataclasses import dataclass, field

from lightning_envs.core import files

_UNSAFE_IN_A_PATH = re.compile(r"[^\w.-]+|^[.-]", re.ASCII)
_LONGEST_LABEL = 72


@dataclass(frozen=True)
class Job:
    """A job or an array task.

    Attributes:
        name: The same on all hosts and in every attempt, and no other job's.
        attempt: Counts from 0. Where the scheduler leaves it at 0, the attempts are counted for it.
        cluster: Sets apart the jobs of one name on clusters that share a file system.
        submit_folder: A folder that all attempts see, for small notes. The default is the working folder.
        array: For an array task, the array's name.
        task: For an array task, its number in the array.
    """

    name: str
    attempt: int = 0
    cluster: str | None = None
    submit_folder: str | None = None
    array: str | None = None
    task: int | None = None

    # The rest is internal.
    # How often the launcher has restarted its workers within this attempt.
    restarts: int = field(default=0, compare=False, repr=False)
    # A launcher that ends with 1, whatever the status of a failed rank.
    status_changed_by: str | None = field(default=None, compare=False, repr=False)
    # Sets this job apart from an older one of the same name.
    submission: str | None = field(default=None, repr=False)

    @property
    def _label(self) -> str:
        """The name, as a part of file names and run ids."""
        safe = _UNSAFE_IN_A_PATH.sub("_", self.name).rstrip("_")
        if safe == self.name and len(safe) <= _LONGEST_LABEL:
            return safe
        return f"{safe[: _LONGEST_LABEL - 7]}-{files.digest(self.name, length=6)}".lstrip("-")

    @property
    def _place(self) -> list[str | None]:
        return [self.cluster, self.submit_folder, *([self.submission] if self.submission else [])]
