"""Run the examination, and print its result or its failure."""

import contextlib
import io
import json
import os
import socket
import sys

from lightning_envs.core.deadline import timeout_seconds
from lightning_envs.core.errors import LaunchError
from lightning_envs.session import session

DEFAULT_SECONDS = 120


def run(*, as_json: bool) -> int:
    from lightning_envs.cli.doctor import examination, text

    _set_stdout_aside()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            report = examination.examine(timeout_seconds(default=DEFAULT_SECONDS))
    except LaunchError as error:
        host = socket.gethostname()
        print(f"doctor failed on {host}: {type(error).__name__}: {error}", file=sys.stderr)
        if as_json and _speaks_for_the_launch():
            failure = {"ok": False, "host": host, "error": str(error), "ranks": []}
            print(json.dumps({**failure, "variables": examination.shown_variables()}), flush=True)
        # As for an uncaught exception, so that the exit handlers do not wait for the other ranks.
        sys.last_value = error
        return 1
    if report is not None:
        print(json.dumps(report) if as_json else text.render(report), flush=True)
    return 0


def _speaks_for_the_launch() -> bool:
    try:
        return session().launch().rank == 0
    except LaunchError:
        names = (launcher._rank_variable or "" for launcher in session().launchers.all().values())
        rank = next((os.environ[name].strip() for name in names if name in os.environ), "")
        return not rank.isdecimal() or int(rank) == 0


def _set_stdout_aside() -> None:
    """Gloo and NCCL write to the descriptor itself, and NCCL goes on until the process has ended."""
    sys.stdout.flush()
    # A caller that captures the report has a stream with no descriptor.
    with contextlib.suppress(AttributeError, io.UnsupportedOperation):
        if sys.stdout.fileno() == 1:
            sys.stdout = os.fdopen(os.dup(1), "w")
            os.dup2(2, 1)
