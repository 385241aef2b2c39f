"""The files of a Lite collection: making them durable, and noticing what is gone.

Left alone, Lite syncs neither its log nor its segments. It also opens a collection that lacks
some of them, and falls back on an older manifest and deletes the segments that it does not name.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from manifold_milvus.errors import DamagedDataError, StoreError

# The length of each log file as far as it was acknowledged, which tells a loss from a torn tail.
_ACKNOWLEDGED = "acknowledged.json"
_ACKNOWLEDGED_BYTES = 4096
_MOST_LOGS = 64
_LOG = re.compile(r"wal_(?:data|delta)_(\d+)\.arrow")


def sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_with_folders(path: Path, root: Path) -> None:
    for entry in (path, *path.parents[: len(path.relative_to(root).parts)]):
        sync(entry)


def write_durably(path: Path, text: str) -> None:
    draft = path.with_suffix(".tmp")
    draft.write_text(text)
    sync(draft)
    draft.replace(path)
    sync(path.parent)


def segments(folder: Path, partitions: Mapping[str, Mapping[str, list[str]]]) -> Iterator[Path]:
    """The files of rows and of deletions that a manifest names."""
    for partition, kinds in partitions.items():
        for name in (*kinds["data_files"], *kinds["delta_files"]):
            yield folder / "partitions" / partition / name


class Log:
    """Syncs a collection's log after each write, and notes how far it reaches."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lengths = {
            name: length
            for name, length in _acknowledged(folder).items()
            if (folder / "wal" / name).exists()
        }

    def acknowledge(self, *paths: str | None) -> None:
        """``paths`` are the log files in use. Those of an earlier run may end in a torn entry."""
        for path in (Path(path) for path in paths if path):
            length = path.stat().st_size
            if path.name not in self._lengths:
                sync_with_folders(path, self._folder)
            elif length != self._lengths[path.name]:
                sync(path)
            self._lengths[path.name] = length
        names = sorted(self._lengths, key=_number)[-_MOST_LOGS:]
        self._lengths = {name: self._lengths[name] for name in names}
        # One block, written in place: a kill cannot tear it, and a stale one only claims less.
        path = self._folder / _ACKNOWLEDGED
        with path.open("r+b" if path.exists() else "wb") as stream:
            stream.write(json.dumps(self._lengths).encode().ljust(_ACKNOWLEDGED_BYTES))


def prepare(folder: Path) -> None:
    """Raise if rows are missing, and otherwise leave the folder safe for Lite to open."""
    _read_json(folder, "schema.json")
    has_history = (folder / "manifest.json.prev").exists() or any(folder.glob("*/*/*/*.parquet"))
    manifest: dict[str, Any] = {}
    if has_history or (folder / "manifest.json").exists():
        manifest = _read_json(folder, "manifest.json")
    for path in segments(folder, manifest.get("partitions", {})):
        try:
            pq.read_metadata(path)
        except (OSError, pa.ArrowException) as error:
            remedy = ", or give up its rows by taking its name out of manifest.json"
            raise damaged(folder, path, remedy) from error

    first_unflushed = manifest.get("active_wal_number") or 0
    for name, length in _acknowledged(folder).items():
        if _number(name) >= first_unflushed:
            _require_log(folder, folder / "wal" / name, length)
    for path in _logs(folder):
        # A kill at the end of a flush leaves rows in both places, and Lite would count them twice.
        if _number(path.name) < first_unflushed:
            path.unlink()


def remove_indexes(folder: Path) -> None:
    for path in folder.glob("partitions/*/indexes/*"):
        path.unlink()


def is_collection(folder: Path) -> bool:
    """Also one that has lost its schema, if it holds rows."""
    if (folder / "schema.json").exists():
        return True
    return any(folder.glob("partitions/*/data/*")) or bool(_logs(folder))


def damaged(folder: Path, path: Path, remedy: str = "") -> DamagedDataError:
    state = "damaged" if path.exists() else "missing"
    return DamagedDataError(
        f"{folder.name!r} cannot be read whole: {path} is {state}. "
        f"Restore the database from a backup{remedy}"
    )


def unreadable(folder: Path, error: Exception) -> StoreError:
    if isinstance(error, OSError) and error.errno:
        return StoreError(f"Milvus Lite cannot open {folder}: {error}")
    return DamagedDataError(
        f"{folder.name!r} cannot be read whole: a file in {folder} is damaged ({error}). "
        "Restore the database from a backup"
    )


def _read_json(folder: Path, name: str) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / name).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError) as error:
        raise damaged(folder, folder / name) from error


def _acknowledged(folder: Path) -> dict[str, int]:
    try:
        return dict(json.loads((folder / _ACKNOWLEDGED).read_bytes()))
    except (FileNotFoundError, ValueError):
        return {}  # it is only a witness, and the next write makes it anew


def _require_log(folder: Path, path: Path, length: int) -> None:
    remedy = f", or give up the latest writes by deleting {folder / _ACKNOWLEDGED}"
    try:
        with path.open("rb") as stream:
            content = stream.read(length)
        if content:
            pa.ipc.open_stream(content).read_all().validate(full=True)
    except (OSError, pa.ArrowException) as error:
        raise damaged(folder, path, remedy) from error
    if len(content) < length:
        raise damaged(folder, path, remedy)


def _logs(folder: Path) -> list[Path]:
    return [path for path in folder.glob("wal/*") if _LOG.fullmatch(path.name)]


def _number(log_name: str) -> int:
    return int(log_name.rpartition("_")[2].partition(".")[0])
