"""The note that tells Lightning's children how many they are on the node, and who started their parent."""

import json
from dataclasses import asdict, replace

from lightning_envs.core import settings, variables
from lightning_envs.core.launch import Launch
from lightning_envs.core.variables import Environ


def write(parent: Launch, task_marks: list[str]) -> str:
    """`parent` is the place of local rank 0 in the whole job."""
    return json.dumps({"marks": task_marks, "launch": asdict(parent)})


def read(environ: Environ, task_marks: list[str]) -> Launch | None:
    """Describe this process, or return None if the note is for a task from before another launcher."""
    try:
        content = json.loads(settings.parent_note(environ) or "")
        if content["marks"] != task_marks:
            return None
        parent = Launch(**content["launch"])
    except (ValueError, TypeError, KeyError, RecursionError):
        allowed = "unset: lightning_envs sets it for Lightning's children"
        raise variables.invalid(environ, settings.PARENT, allowed) from None
    local_rank = variables.required_integer(environ, "LOCAL_RANK")
    return replace(parent, rank=parent.rank + local_rank, local_rank=local_rank)
