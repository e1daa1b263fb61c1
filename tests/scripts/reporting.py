"""How a script tells its test what it saw."""

import json
import os
import socket


def report(**fields):
    line = json.dumps({"host": socket.gethostname(), "job": os.environ.get("JOB", "job"), **fields})
    descriptor = os.open(os.environ["REPORTS"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(descriptor, f"{line}\n".encode())
    os.close(descriptor)
