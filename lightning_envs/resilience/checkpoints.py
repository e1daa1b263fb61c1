"""The checkpoints of one `fit` of one run, on any file system that Lightning can save to.

Each save gets a new folder, and counts only once `latest.json` names it. So the previous one stays until then.
"""

import contextlib
import io
import json
import os
import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import fsspec
import torch

from lightning_envs.core import files
from lightning_envs.core.errors import LaunchError

# Format 2 adds a file for each rank, and to the record what is needed before the script's `setup`.
FORMAT = 2
STEP, VALIDATION, FINISHED = "step", "validation", "finished"
_RECORD = "latest.json"
_FIELDS = {
    "save": str,
    "global_step": int,
    "fit_number": int,
    "model": str,
    "world_size": int,
    "stage": str,
    "retired": bool,
    "loop": dict,
}
_SAVE = re.compile(r"step-[0-9]+-[0-9a-f]+")


def run_folder(default_root_dir: str, run_id: str) -> str:
    root = default_root_dir if "://" in default_root_dir else os.path.abspath(default_root_dir)
    return posixpath.join(root, "requeue_checkpoints", run_id)


def saves_in(run: str) -> list["Save"]:
    """The latest save of each fit of a run."""
    fs, path = fsspec.core.url_to_fs(run)
    folders = fs.ls(path, detail=False) if fs.isdir(path) else []
    found = (CheckpointDirectory(posixpath.join(run, posixpath.basename(each.rstrip("/")))) for each in sorted(folders))
    return [Save(directory, record) for directory in found if (record := directory.latest()) is not None]


class CheckpointDirectory:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._fs, self._path = fsspec.core.url_to_fs(folder)
        self._is_local = "file" in self._fs.protocol

    def checkpoint_path(self, save: str) -> str:
        return posixpath.join(self.folder, save, "model.ckpt")

    def latest(self) -> dict[str, Any] | None:
        try:
            content = self._fs.cat_file(f"{self._path}/{_RECORD}")
        except (FileNotFoundError, NotADirectoryError):
            return None
        path = f"{self.folder}/{_RECORD}"
        record = files.parse_record(content, path, FORMAT, _FIELDS)
        if not _SAVE.fullmatch(record["save"]):
            raise LaunchError(f"{path} is damaged, and was left as it is.\nRemove it to start afresh.")
        return record

    def commit(self, record: dict[str, Any]) -> None:
        """Make a whole save the latest, and only then remove the others."""
        if self._is_local:
            for path in self._fs.find(f"{self._path}/{record['save']}"):
                with open(path, "rb") as file:
                    os.fsync(file.fileno())
        self._write({**record, "format": FORMAT})
        for path in self._fs.ls(self._path, detail=False):
            name = posixpath.basename(path.rstrip("/"))
            if name != record["save"] and _SAVE.fullmatch(name):
                self.discard(name)

    def discard(self, save: str) -> None:
        with contextlib.suppress(OSError):
            self._fs.rm(f"{self._path}/{save}", recursive=True)

    def amend(self, **fields: object) -> None:
        if (record := self.latest()) is not None:
            self._write({**record, **fields})

    def save_part(self, save: str, name: str, state: object) -> None:
        """Keep beside Lightning's checkpoint what that leaves out."""
        content = io.BytesIO()
        torch.save(state, content)
        self._fs.makedirs(f"{self._path}/{save}", exist_ok=True)
        self._fs.pipe_file(f"{self._path}/{save}/{name}.pt", content.getvalue())

    def load_part(self, save: str, name: str, device: torch.device | None = None) -> Any:
        """Tensors that were on an accelerator come back on `device`."""
        try:
            content = self._fs.cat_file(f"{self._path}/{save}/{name}.pt")
        except FileNotFoundError:
            return None

        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" or device is None else storage.to(device=device)

        # This run wrote the file, and a dataset's state may be any object.
        return torch.load(io.BytesIO(content), map_location=place, weights_only=False)

    def _write(self, record: dict[str, Any]) -> None:
        text = json.dumps(record, indent=1)
        if self._is_local:
            files.write_atomically(Path(self._path, _RECORD), text, durable=True)
        else:
            self._fs.pipe_file(f"{self._path}/{_RECORD}", text.encode())


@dataclass(frozen=True)
class Save:
    directory: CheckpointDirectory
    record: dict[str, Any]

    @property
    def path(self) -> str:
        return self.directory.checkpoint_path(self.record["save"])

    @property
    def name(self) -> str:
        """Of its fit. The directory's name has a suffix if another fit of that name was there first."""
        return str(self.record.get("name") or posixpath.basename(self.directory.folder))

    def part(self, name: str, device: torch.device | None = None) -> Any:
        return self.directory.load_part(self.record["save"], name, device)
