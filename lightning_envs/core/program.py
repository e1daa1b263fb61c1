"""How this program was started, and how it is ending."""

import dis
import re
import sys
import threading
from pathlib import Path
from types import FrameType

from lightning_envs.core import files

_HARMLESS = re.compile(r"--?[A-Za-z][\w.-]{0,40}|[-+]?[0-9.]{1,10}(e[-+]?[0-9]+)?|[Tt]rue|[Ff]alse")


def failed() -> bool:
    """Tell, at exit, whether an uncaught exception is ending the program."""
    return getattr(sys, "last_value", None) is not None


def outermost_frame() -> FrameType:
    frame = sys._current_frames()[threading.main_thread().ident or 0]
    while frame.f_back is not None:
        frame = frame.f_back
    return frame


def has_returned(frame: FrameType) -> bool:
    """Tell, at exit, whether the program ran to its last line. Python does not tell the status of a `sys.exit`."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def command_line() -> list[str]:
    """The script's name and arguments as they were typed, less what a launcher adds for each rank."""
    words = sys.orig_argv[1:]
    while words and words[0].startswith("-") and words[0] not in ("-c", "-m", "-"):
        words = words[2 if words[0] in ("-W", "-X") else 1 :]
    return [word for word in words if not word.startswith(("--local_rank=", "--local-rank="))]


def script_digest() -> str:
    """Empty if the program is no file."""
    try:
        return files.digest(Path(getattr(sys.modules["__main__"], "__file__", "")).read_bytes().hex())
    except OSError:
        return ""


def discreet(word: str) -> str:
    """A word of the command line as it may be stored: options and short numbers as they are, the rest as digests."""
    if _HARMLESS.fullmatch(word):
        return word
    name, equals, value = word.partition("=")
    if equals and re.fullmatch(r"[-+~]{0,2}[A-Za-z][\w./-]{0,60}", name):
        return f"{name}={value if _HARMLESS.fullmatch(value) else '#' + files.digest(value, length=6)}"
    return f"#{files.digest(word, length=6)}"


def arguments() -> list[str]:
    return [discreet(word) for word in command_line()]


def seed() -> int | None:
    """The seed that the script has given torch. torch's own choice has 64 bits."""
    value = sys.modules["torch"].initial_seed() if hasattr(sys.modules.get("torch"), "initial_seed") else None
    return value if value is not None and value < 2**32 else None
