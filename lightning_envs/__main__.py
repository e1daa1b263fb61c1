"""The command line: `lightning-envs doctor`."""

import argparse
import contextlib
import ctypes
import json
import os
import socket
import sys
from collections.abc import Iterator, Sequence

from lightning_envs import __version__
from lightning_envs.core.deadline import timeout_seconds
from lightning_envs.core.errors import LaunchError
from lightning_envs.launchers import detection

_DOCTOR_SECONDS = 120


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lightning-envs", description="Run Lightning as one job under any launcher.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    doctor = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "doctor",
        help="check a launch without a model",
        description="Start this as you would start your script, for example `srun lightning-envs doctor`. It waits "
        f"LIGHTNING_ENVS_TIMEOUT seconds for the other ranks, by default {_DOCTOR_SECONDS}.",
    )
    doctor.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    # Some launchers add this argument to every command.
    doctor.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    return _doctor(as_json=parser.parse_args(argv).json)


def _doctor(*, as_json: bool) -> int:
    from lightning_envs.cli.doctor import examination, text

    try:
        with _stdout_to_stderr():
            report = examination.examine(timeout_seconds(default=_DOCTOR_SECONDS))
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
        return detection.current().rank == 0
    except LaunchError:
        names = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
        rank = next((os.environ[name].strip() for name in names if name in os.environ), "")
        return not rank.isdecimal() or int(rank) == 0


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Gloo and NCCL write to the descriptor itself."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)


if __name__ == "__main__":
    sys.exit(main())
