"""The checkpoints of one `fit` of one run, on any file system that Lightning can save to.

Each save gets a new folder, and counts only once `latest.json` names it. So the previous one stays until then.
A save has a checkpoint of its own, or only its difference from a base: one that the script has written.
"""

import contextlib
import io
import json
import os
import posixpath
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import fsspec
import torch

from lightning_envs.core import files
from lightning_envs.core.errors import LaunchError

# Format 2 adds a file for each rank, and to the record what is needed before the script's `setup`.
FORMAT = 2
STEP, VALIDATION, FINISHED = "step", "validation", "finished"
_RECORD = "latest.json"
_CHECKPOINT = "model.ckpt"
_WRITTEN, _WRITTEN_FORMAT = "written.json", 1
# A second name of the base, which the script may delete before its next has a save. It takes no room until then.
_LINK = "base"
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


def stamps_in(path: str) -> dict[str, list[Any]]:
    """The size and the time of the file, or of each file in the folder, by its name within that."""
    fs, bare = fsspec.core.url_to_fs(path)
    fs.invalidate_cache()
    found = fs.find(bare, detail=True)
    return {name[len(bare) :].lstrip("/"): [info["size"], str(info.get("mtime"))] for name, info in found.items()}


class CheckpointDirectory:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        # Lightning saves in a transaction of the shared instance, which would swallow what our thread writes meanwhile.
        self._fs, self._path = fsspec.core.url_to_fs(folder, skip_instance_cache=True)
        self._is_local = "file" in self._fs.protocol

    def checkpoint_path(self, save: str) -> str:
        return posixpath.join(self.folder, save, _CHECKPOINT)

    def latest(self) -> dict[str, Any] | None:
        try:
            content = self._fs.cat_file(f"{self._path}/{_RECORD}")
        except (FileNotFoundError, NotADirectoryError):
            return None
        path = f"{self.folder}/{_RECORD}"
        record = files.parse_record(content, path, FORMAT, _FIELDS)
        if not all(_SAVE.fullmatch(str(each.get("save"))) for each in (record, record.get("earlier") or record)):
            raise LaunchError(f"{path} is damaged, and was left as it is.\nRemove it to start afresh.")
        return record

    def commit(self, record: dict[str, Any], earlier: dict[str, Any] | None) -> dict[str, Any]:
        """Make a whole save the latest, and only then remove the others, except for the `earlier` one."""
        stamps = stamps_in(posixpath.join(self.folder, record["save"]))
        if self._is_local:
            for name in stamps:
                with open(f"{self._path}/{record['save']}/{name}", "rb") as file:
                    os.fsync(file.fileno())
        sizes = {name: size for name, (size, _) in stamps.items() if not name.startswith(_LINK)}
        record = {**record, "sizes": sizes, "format": FORMAT}
        self._write({**record, "earlier": earlier and {**earlier, "earlier": None}})
        # The save counts by now, so nothing may fail it.
        with contextlib.suppress(OSError):
            for path in self._fs.ls(self._path, detail=False):
                name = posixpath.basename(path.rstrip("/"))
                if earlier and name == earlier["save"]:
                    self.discard(f"{name}/{_LINK}")
                elif name != record["save"] and _SAVE.fullmatch(name):
                    self.discard(name)
        return record

    def link_base(self, save: str, base: str) -> None:
        """Where there are no hard links, the save is of use only as long as the script keeps its file."""
        if self._is_local and os.path.exists(base):
            link = f"{self._path}/{save}/{_LINK}"
            try:
                shutil.copytree(base, link, copy_function=os.link) if os.path.isdir(base) else os.link(base, link)
            except OSError:
                self.discard(f"{save}/{_LINK}")

    def unlink_base(self, record: dict[str, Any]) -> None:
        """So that the room is freed when the user deletes the script's checkpoint."""
        if os.path.exists(record["base"]):
            self.discard(f"{record['save']}/{_LINK}")

    def remove(self) -> None:
        """With the run's folder, if nothing else is in it."""
        with contextlib.suppress(OSError):
            self._fs.rm_file(f"{self._path}/{_RECORD}")
            self._fs.rm(self._path, recursive=True)
            self._remove_empty_parents()

    def written(self) -> dict[str, Any]:
        """The note of the files that the script has written."""
        content = self._fs.cat_file(f"{self._path}/{_WRITTEN}")
        return files.parse_record(
            content, _WRITTEN, _WRITTEN_FORMAT, {"fits": list, "hyperparameters": str, "files": dict}
        )

    def note_written(self, **fields: object) -> None:
        self._fs.makedirs(self._path, exist_ok=True)
        self._replace(_WRITTEN, json.dumps({**fields, "format": _WRITTEN_FORMAT}), durable=False)

    def remove_written(self) -> None:
        with contextlib.suppress(OSError):
            self._fs.rm_file(f"{self._path}/{_WRITTEN}")
            if self._is_local:
                os.rmdir(self._path)
            self._remove_empty_parents()

    def discard(self, save: str) -> None:
        with contextlib.suppress(OSError):
            self._fs.rm(f"{self._path}/{save}", recursive=True)

    def amend(self, **fields: object) -> None:
        if (record := self.latest()) is not None:
            self._write({**record, **fields})

    def save_checkpoint(self, save: str, write: Callable[[IO[bytes]], None]) -> None:
        self._fs.makedirs(f"{self._path}/{save}", exist_ok=True)
        with self._fs.open(f"{self._path}/{save}/{_CHECKPOINT}", "wb") as file:
            write(file)

    def save_part(self, save: str, name: str, state: object) -> None:
        """Keep beside Lightning's checkpoint what that leaves out."""
        content = io.BytesIO()
        # torch's default protocol spells out bytes as text, which takes several times as long.
        torch.save(state, content, pickle_protocol=4)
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
        self._replace(_RECORD, json.dumps(record, indent=1), durable=True)

    def _replace(self, name: str, text: str, *, durable: bool) -> None:
        if self._is_local:
            files.write_atomically(Path(self._path, name), text, durable=durable)
        else:
            self._fs.pipe_file(f"{self._path}/{name}", text.encode())

    def _remove_empty_parents(self) -> None:
        if self._is_local:
            os.rmdir(run := os.path.dirname(self._path))
            os.rmdir(os.path.dirname(run))


@dataclass(frozen=True)
class Save:
    directory: CheckpointDirectory
    record: dict[str, Any]

    @property
    def path(self) -> str:
        """What Lightning loads."""
        return str(self.record.get("base") or self.directory.checkpoint_path(self.record["save"]))

    @property
    def link(self) -> str:
        return posixpath.join(self.directory.folder, self.record["save"], _LINK)

    def torn_file(self) -> str | None:
        """One of our files that has lost bytes. A resume can do without a rank's file that is gone."""
        folder = posixpath.join(self.directory.folder, self.record["save"])
        stamps = stamps_in(folder)
        for name, size in self.record.get("sizes", {}).items():
            if stamps[name][0] < size if name in stamps else not name.startswith(("rank-", "data-", "tables")):
                return posixpath.join(folder, name)
        return None

    @property
    def name(self) -> str:
        """Of its fit. The directory's name has a suffix if another fit of that name was there first."""
        return str(self.record.get("name") or posixpath.basename(self.directory.folder))

    def part(self, name: str, device: torch.device | None = None) -> Any:
        return self.directory.load_part(self.record["save"], name, device)
