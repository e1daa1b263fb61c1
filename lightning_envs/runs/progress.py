"""Notice a job that is requeued again and again, and gets no further."""

from typing import Any

from lightning_envs.core import fingerprint
from lightning_envs.runs.notes import JobNotes

_TOPIC = "stops"
_SAVES = "saves"
_MOST_WASTED_ATTEMPTS = 3


def last_first_step(notes: JobNotes) -> int | None:
    """The step from which the fit that last stopped had started."""
    return notes.get(_TOPIC).get("step")


def note_progress(notes: JobNotes) -> None:
    if notes.get(_TOPIC):
        notes.put(_TOPIC)


def note_save(notes: JobNotes, fit: int, step: int) -> None:
    """Remember the last attempt that saved further than any before."""
    if [fit, step] > notes.get(_SAVES).get("furthest", [0, 0]):
        notes.put(_SAVES, furthest=[fit, step], attempt=notes.job.attempt)


def why_no_restart(notes: JobNotes) -> str | None:
    wasted = notes.job.attempt - notes.get(_SAVES).get("attempt", -1) - 1
    if wasted < _MOST_WASTED_ATTEMPTS:
        return None
    return f"{wasted} attempts in a row before this one saved no further step that is known here"


def note_stop(notes: JobNotes, first_step: int | None, description: dict[str, Any]) -> str | None:
    """Return why the job must not be requeued, if so."""
    last = notes.get(_TOPIC)
    # The first of them did get further.
    attempts = sorted({*last.get("attempts", ()), notes.job.attempt})
    notes.put(_TOPIC, attempts=attempts, step=first_step, fit=description)
    if len(attempts) <= _MOST_WASTED_ATTEMPTS:
        return None
    wasted = f"{len(attempts) - 1} attempts in a row got no further than the one before"
    if differences := fingerprint.differences(last["fit"], description):
        return f"{wasted}, since {'; '.join(differences)}. Keep that the same at every start, and submit again."
    place = "" if first_step is None else f" (from step {first_step})"
    return f"{wasted}{place}. Give the job the time to get past its start-up or its validation."
