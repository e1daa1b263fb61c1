"""How this program was started, and how it is ending."""

import sys


def failed() -> bool:
    """Tell, at exit, whether an uncaught exception is ending the program."""
    return getattr(sys, "last_value", None) is not None


def command_line() -> list[str]:
    """The script's name and arguments as they were typed, less what a launcher adds for each rank."""
    words = sys.orig_argv[1:]
    while words and words[0].startswith("-") and words[0] not in ("-c", "-m", "-"):
        words = words[2 if words[0] in ("-W", "-X") else 1 :]
    return [word for word in words if not word.startswith(("--local_rank=", "--local-rank="))]
