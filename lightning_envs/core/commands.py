"""Run a scheduler's own commands: never through a shell, and never without a deadline."""

import contextlib
import subprocess
from collections.abc import Mapping

from lightning_envs.core.deadline import Deadline, timeout_seconds

_SECONDS_TO_ANSWER = 20


def ask(*command: str, environ: Mapping[str, str] | None = None) -> str:
    """Return what the command printed, or nothing."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return _run(command, environ, _SECONDS_TO_ANSWER).stdout.strip()
    return ""


def insist(*command: str, deadline: Deadline) -> tuple[str, str | None]:
    """Repeat a command that fails, since its server may be busy. Return what it printed, and why it last failed."""
    while True:
        printed, failure = _attempt(command, min(_SECONDS_TO_ANSWER, deadline.left + 1))
        if failure is None or deadline.passed:
            return printed, failure
        deadline.pause(1)


def order(*command: str) -> str | None:
    """Return None, or why the command failed."""
    return _attempt(command, min(120, timeout_seconds()))[1]


def _attempt(command: tuple[str, ...], seconds: float) -> tuple[str, str | None]:
    try:
        process = _run(command, None, seconds)
    except (OSError, subprocess.TimeoutExpired) as error:
        return "", f"`{' '.join(command)}` could not be run: {error}"
    if process.returncode != 0:
        return "", f"`{' '.join(command)}` failed: {(process.stderr or process.stdout).strip() or process.returncode}"
    return process.stdout.strip(), None


def _run(
    command: tuple[str, ...], environ: Mapping[str, str] | None, seconds: float
) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        command,
        env=environ,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=seconds,
    )
