"""The record of what the scheduler said."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    """A job or an array task, which keeps its name when it is run again."""

    name: str
    # Counts from 0.
    attempt: int
    cluster: str | None = None
    submit_folder: str | None = None
    # For an array task: the array's name, and the task's number in it.
    array: str | None = None
    task: int | None = None
