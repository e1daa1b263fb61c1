"""How a script tells its test what it saw."""

import atexit
import json
import os
import socket
import sys
import time


def report(**fields):
    line = json.dumps({"host": socket.gethostname(), "job": os.environ.get("JOB", "job"), **fields})
    descriptor = os.open(os.environ["REPORTS"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, f"{line}\n".encode())
    os.close(descriptor)


@atexit.register
def _let_gloo_finish():
    """A Gloo thread that frees its last tensor while Python exits aborts the process, also in stock Lightning."""
    if (dist := sys.modules.get("torch.distributed")) is not None and dist.is_initialized():
        time.sleep(0.2)
