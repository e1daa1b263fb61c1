"""Print the history of the runs in a folder."""

import contextlib
import json
import sys
from pathlib import Path

from lightning_envs.cli.status import reading, summary, text
from lightning_envs.core.log import printable


def run(folder: Path, *, as_json: bool) -> int:
    if not folder.is_dir():
        _complain(f"{folder} is not a folder. Name the one from which the jobs were submitted.")
        return 2
    found = summary.summarise(reading.attempts_in(folder, lambda reason: _complain(f"Left out: {reason}")))
    # The reader may be `head`.
    with contextlib.suppress(BrokenPipeError):
        if as_json:
            print(json.dumps(found), flush=True)
        elif found["runs"]:
            print(text.render(found), flush=True)
        else:
            print(printable(f"No runs in {folder.absolute()}. Name the folder from which the jobs were submitted."))
    return 0


def _complain(message: str) -> None:
    print(printable(message), file=sys.stderr)
