"""Run a scheduler's own commands: never through a shell, and never without a deadline."""

import contextlib
import subprocess
from collections.abc import Mapping

from lightning_envs.core.deadline import timeout_seconds


def ask(*command: str, environ: Mapping[str, str] | None = None) -> str:
    """Return what the command printed, or nothing."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return _run(command, environ, 20).stdout.strip()
    return ""


def order(*command: str) -> str | None:
    """Return None, or why the command failed."""
    return attempt(*command, seconds=min(120, timeout_seconds()))[1]


def attempt(*command: str, seconds: float) -> tuple[str, str | None]:
    """Return what the command printed and None, or nothing and why it failed."""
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
