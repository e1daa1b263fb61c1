"""The arguments of the command."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from lightning_envs import __version__
from lightning_envs.cli.doctor import command
from lightning_envs.cli.status import command as status_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lightning-envs", description="Run Lightning as one job under any launcher.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND", dest="command")
    doctor = commands.add_parser(
        "doctor",
        help="check a launch without a model",
        description="Start this as you would start your script, for example `srun lightning-envs doctor`. It waits "
        f"LIGHTNING_ENVS_TIMEOUT for the other ranks, by default {command.DEFAULT_SECONDS} s.",
    )
    doctor.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    # Some launchers add this argument to every command.
    doctor.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    status = commands.add_parser(
        "status",
        help="show the history of the runs in a folder",
        description="Show how far each run is, how its attempts ended, and where its time went.",
    )
    status.add_argument("folder", nargs="?", default=".", metavar="FOLDER", help="where the jobs were submitted")
    status.add_argument("--json", action="store_true", help="print one JSON object and nothing else")
    arguments = parser.parse_args(argv)
    if arguments.command == "status":
        return status_command.run(Path(os.path.expanduser(arguments.folder)), as_json=arguments.json)
    return command.run(as_json=arguments.json)
