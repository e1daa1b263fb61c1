"""The arguments of the command."""

import argparse
from collections.abc import Sequence

from lightning_envs import __version__
from lightning_envs.cli.doctor import command


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lightning-envs", description="Run Lightning as one job under any launcher.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    doctor = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "doctor",
        help="check a launch without a model",
        description="Start this as you would start your script, for example `srun lightning-envs doctor`. It waits "
        f"LIGHTNING_ENVS_TIMEOUT seconds for the other ranks, by default {command.DEFAULT_SECONDS}.",
    )
    doctor.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    # Some launchers add this argument to every command.
    doctor.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    return command.run(as_json=parser.parse_args(argv).json)
