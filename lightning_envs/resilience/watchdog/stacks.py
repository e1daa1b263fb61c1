"""Where a process is: read directly, or dumped to a file by a signal where Python cannot run."""

import contextlib
import faulthandler
import os
import re
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from lightning_envs.core.deadline import Deadline
from lightning_envs.core.processes import Process

# File, line and function of each frame, the innermost last.
Stack = list[tuple[str, int, str]]

_SIGNAL = getattr(signal, "SIGRTMIN", 0) + 9
_F_SETSIG, _F_SETOWN_EX, _F_OWNER_TID = 10, 15, 0
_DUMPED_FRAME = re.compile(r'File "(.*)", line ([0-9]+) in (.*)')
_LIBRARY = re.compile(
    r"/(torch|torchmetrics|lightning|pytorch_lightning|lightning_fabric|lightning_utilities)/|^<frozen"
)
_OURS = str(Path(__file__).parents[2]) + os.sep
_PYTHONS = str(Path(contextlib.__file__).parent) + os.sep
_INNERMOST = 3
_MOST_FRAMES = 15


def main_frames() -> list[tuple[FrameType, int]]:
    """The innermost last."""
    return list(traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0]))[::-1]


def of_main_thread() -> Stack:
    return [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in main_frames()]


def is_scripts(file: str) -> bool:
    is_pythons = file.startswith(_PYTHONS) and "-packages" not in file
    return not (is_pythons or file.startswith(_OURS) or _LIBRARY.search(file))


def waits_for_ranks(stack: Stack) -> str | None:
    """Name the wait for other ranks that the stack shows by itself."""
    if any(file.startswith((f"{_OURS}rendezvous", f"{_OURS}resilience/agreement")) for file, _, _ in stack):
        return "a meeting of the ranks"
    file, _, function = stack[-1] if stack else ("", 0, "")
    if file.endswith("fabric/utilities/distributed.py") and function in ("__call__", "__exit__"):
        return "the barrier after prepare_data"
    return function if file.endswith("distributed_c10d.py") else None


def shortened(stack: Stack) -> Stack:
    """The script's own frames, and the innermost."""
    stack = [frame for frame in stack if not frame[0].startswith(_OURS)]
    return [*(frame for frame in stack[:-_INNERMOST] if is_scripts(frame[0])), *stack[-_INNERMOST:]][-_MOST_FRAMES:]


def read_dump(path: str) -> Stack:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        # Without the heading, this is the rest of an earlier dump.
        _, heading, dump = file.read(2**20).rpartition("(most recent call first)")
        frames = _DUMPED_FRAME.findall(dump) if heading else []
        return shortened([(name, int(line), function) for name, line, function in reversed(frames)])
    return []


def dump_on_request(path: str) -> bool:
    """Tell whether this process now does, which needs Linux and a signal that nothing else uses."""
    if sys.platform != "linux" or Process(os.getpid()).catches(_SIGNAL):
        return False
    # Only the thread that takes the signal: to walk the frames of one that is running can crash the process.
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_SYNC, 0o600)
    faulthandler.register(_SIGNAL, file, all_threads=False)
    return True


def of_worker(pid: int, path: str) -> Stack:
    """The worker dumps into its rank's file."""
    if not Process(pid).catches(_SIGNAL):
        return []
    return await_dump(path, lambda: os.kill(pid, _SIGNAL))


def await_dump(path: str, request: Callable[[], object]) -> Stack:
    with contextlib.suppress(OSError):
        os.truncate(path, 0)
        request()
        patience = Deadline(0.4)
        while not (read_dump(path) or patience.passed):
            patience.pause(0.02)
        time.sleep(0.1)
        return read_dump(path)
    return []


def dump_at_a_connection(server: socket.socket, *, is_on: bool) -> None:
    """The kernel then signals the main thread, which needs no GIL to dump its stack."""
    import fcntl

    with contextlib.suppress(OSError):
        fcntl.fcntl(server, _F_SETSIG, _SIGNAL)
        fcntl.fcntl(server, _F_SETOWN_EX, struct.pack("ii", _F_OWNER_TID, os.getpid()))
        fcntl.fcntl(server, fcntl.F_SETFL, os.O_ASYNC * is_on)
