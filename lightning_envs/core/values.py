"""What may be shared between ranks: a name, and JSON of bounded size."""

import json

from lightning_envs.core.errors import LaunchError

LARGEST_BYTES = 2**20
_LONGEST_NAME = 1000


def check_name(name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_NAME:
        raise LaunchError(f"The name {name!r:.100} is not valid. It must be text of 1 to {_LONGEST_NAME} characters.")
    return name


def encode(name: str, value: object) -> str:
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        _check_keys(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise LaunchError(
            f"The value of {name!r} is not JSON: {error}.\n"
            "Use text, finite numbers, booleans, None, and lists or text-keyed dicts of those; str() a path."
        ) from None
    size = len(text.encode(errors="surrogatepass"))
    if size > LARGEST_BYTES:
        raise LaunchError(
            f"The value of {name!r} is {size:,} bytes as JSON, over the limit of 1 MiB.\n"
            "Write it to a file and share the path."
        )
    return text


def _check_keys(value: object) -> None:
    """JSON would silently turn other keys into text."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r} is not text")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            _check_keys(item)
