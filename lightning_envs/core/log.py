"""The package's logger, and what is safe to show."""

import logging

log = logging.getLogger("lightning_envs")
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)

# Like Lightning: speak up unless the program has set up logging for itself.
if not log.hasHandlers():
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("lightning_envs: %(message)s"))
    log.addHandler(_handler)
    log.propagate = False


def printable(text: str) -> str:
    """Control characters would act on the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)
