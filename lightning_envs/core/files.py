"""Files that other processes read while we write them."""

import hashlib
import json
import os
import secrets
from pathlib import Path
from typing import Any

from lightning_envs.core.errors import LaunchError

_SORTING = json.JSONEncoder(sort_keys=True)


def digest(*parts: object, length: int = 16) -> str:
    """Turn any text into a name that is safe in a path or a key."""
    return hashlib.sha256(_SORTING.encode(parts).encode()).hexdigest()[:length]


def write_atomically(path: Path, content: str, *, durable: bool = False) -> None:
    """Replace `path`, so that a reader sees the old content or the new and nothing between."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("x", encoding="utf-8") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def create_atomically(path: Path, content: str) -> bool:
    """Write `path` whole, unless it exists. Tell whether this call made it."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        partial.write_text(content, encoding="utf-8")
        os.link(partial, path)
    except FileExistsError:
        return False
    finally:
        partial.unlink(missing_ok=True)
    return True


def parse_record(content: bytes, path: object, version: int, fields: dict[str, type]) -> dict[str, Any]:
    """Read a stored JSON object of a format up to `version`. The error names the file, which is left as it is."""
    try:
        record = json.loads(content)
    except (ValueError, RecursionError):
        record = None
    if isinstance(record, dict) and isinstance(record.get("format"), int):
        if record["format"] > version:
            raise LaunchError(
                f"{path} has format {record['format']}, and this release reads format {version}.\n"
                "Upgrade lightning-envs."
            )
        if record["format"] > 0 and all(
            name in record and isinstance(record[name], kind) for name, kind in fields.items()
        ):
            return record
    raise LaunchError(f"{path} is damaged, and was left as it is.\nRepair it, or remove it to start afresh.")
