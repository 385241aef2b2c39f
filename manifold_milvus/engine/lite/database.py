"""A Lite database in this process, guarded so that it keeps what it acknowledges.

Lite's private names stand in this file alone, which is why its version is capped.
"""

import logging
import os
import shutil
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa
from milvus_lite.adapter.grpc.server import start_server_in_thread
from milvus_lite.adapter.grpc.servicer import MilvusServicer
from milvus_lite.exceptions import DataDirLockedError, MilvusLiteError
from milvus_lite.server_manager import server_manager_instance as servers

from manifold_milvus.engine import channel
from manifold_milvus.engine.lite import files
from manifold_milvus.engine.lite.rows import Rows, SealedRows
from manifold_milvus.errors import RefusedError, StoreError, UnreachableError

logger = logging.getLogger(__name__)

_NOT_FOUND = 100
_GLANCE_SECONDS = 0.005


@dataclass
class _Open:
    """An open collection. ``rows`` were read when its next write had the number ``version``."""

    lite: Any
    log: files.Log
    rows: Rows | None = None
    version: int = -1
    # A write that began at this version is under way, so the rows before it are still current.
    writing_from: int | None = None


class Database:
    """One folder, shared by all its clients. Changes take turns, as overlapping ones lose rows."""

    _opened: ClassVar[dict[str, "Database"]] = {}
    _registry = threading.RLock()

    def __init__(self, path: str) -> None:
        self.path, self.uri = path, _serve(path)
        self._lite = servers._servers[path][1]
        self.servicer = MilvusServicer(self._lite)
        self._turn = threading.RLock()
        self._users = 0
        self._collections: dict[tuple[str, str], _Open] = {}
        # Requests through a MilvusClient open collections too, so the guard goes inside.
        self._lite.get_collection = self._get_collection

    @classmethod
    def acquire(cls, path: str) -> "Database":
        with cls._registry:
            if path not in cls._opened or cls._opened[path]._lite.closed:
                cls._opened[path] = cls(path)
            cls._opened[path]._users += 1
            return cls._opened[path]

    def release(self) -> None:
        """pymilvus would leave Lite running, and with it the lock on the database."""
        with self._registry, self._turn:
            self._users -= 1
            if not self._users and not channel.has_clients(self.uri.partition("://")[2]):
                servers.release_server(self.path)
                self._opened.pop(self.path, None)
                self._collections.clear()

    @staticmethod
    def path_served_at(address: str) -> str | None:
        ports = {f"127.0.0.1:{entry[2]}": path for path, entry in servers._servers.items()}
        return ports.get(address)

    @contextmanager
    def turn(self, timeout: float) -> Iterator[None]:
        if not self._turn.acquire(timeout=timeout):
            raise UnreachableError(f"Milvus Lite was busy for {timeout:g} s; raise timeout")
        try:
            yield
        finally:
            self._turn.release()

    @contextmanager
    def changing(self, database: str, name: str, timeout: float, *, slow: bool) -> Iterator[None]:
        """Around a change of a collection. Once it ends without an error, it is on disk."""
        with self.turn(timeout):
            key = database, self._lite.resolve_collection_name(name, database)
            opened = self._open(*key)
            if slow:
                self._refresh(opened)
            opened.writing_from = opened.lite._next_seq
            try:
                yield
                if self._lite._collections.get(key) is opened.lite:
                    log = opened.lite._wal
                    opened.log.acknowledge(log.data_path, log.delta_path)
                else:
                    del self._collections[key]
            except BaseException:
                self._abandon(key)
                raise
            finally:
                opened.writing_from = None

    def rows(self, database: str, name: str, timeout: float) -> Rows:
        """What a collection holds. A reader waits for no long write, and holds up no writer."""
        for _ in range(max(1, int(timeout / _GLANCE_SECONDS))):
            opened = self._cached(database, name)
            is_current = (
                opened
                and opened.rows
                and opened.version in (opened.writing_from, opened.lite._next_seq)
            )
            if self._turn.acquire(timeout=0 if is_current else _GLANCE_SECONDS):
                try:
                    return self._refresh(self._open(database, name))
                finally:
                    self._turn.release()
            if opened and opened.rows and is_current:
                return opened.rows
        raise UnreachableError(f"Milvus Lite was busy for {timeout:g} s; raise timeout")

    def names(self, database: str) -> list[str]:
        """Without opening any collection, as Lite's own listing does."""
        self._require(database)
        folders = Path(self._lite._collections_root(database)).glob("*")
        return sorted(folder.name for folder in folders if self._exists(folder))

    def index_specs(self, database: str, name: str) -> list[Any]:
        return list(self._open(database, name).lite._index_specs.values())

    def revision(self, database: str, name: str) -> int:
        return int(self._open(database, name).lite._next_seq)

    def load(self, database: str, name: str, timeout: float) -> bool:
        if (collection := self._open(database, name).lite).load_state == "loaded":
            return False
        with self.turn(timeout):
            self._index(collection)
        return True

    def finish_indexes(self, database: str, name: str) -> None:
        """Lite indexes in the background, and until then scans."""
        self._open(database, name).lite._wait_for_bg()

    def drop(self, database: str, name: str, timeout: float) -> None:
        """In one step, and without the flush that a full disk would fail."""
        with self.turn(timeout):
            self._abandon((database, name))
            for alias in self._lite.list_aliases(name, database):
                self._lite.drop_alias(alias, database)
            if (folder := self._folder(database, name)).exists():
                # Lite empties this folder when it starts, should we be killed first.
                doomed = Path(self._lite._database_staging_root(), uuid.uuid4().hex)
                folder.rename(doomed)
                files.sync(folder.parent)
                shutil.rmtree(doomed)

    def clear_remains(self, database: str, name: str) -> None:
        """An interrupted creation leaves a folder that keeps its name taken."""
        if (folder := self._folder(database, name)).exists() and not self._exists(folder):
            shutil.rmtree(folder)

    def sync_names(self, database: str, name: str = "") -> None:
        """Lite syncs neither its aliases nor the folders in which it renames."""
        aliases, folder = Path(self._lite._aliases_path(database)), self._folder(database, name)
        for path in (aliases, folder):
            if path.exists():
                files.sync_with_folders(path, Path(self.path))

    def _exists(self, folder: Path) -> bool:
        return (folder / "schema.json").exists() or files.holds_rows(folder)

    def _folder(self, database: str, name: str) -> Path:
        return Path(self._lite._collection_dir(name, database))

    def _require(self, database: str) -> None:
        if not self._lite.has_database(database):
            raise StoreError(f"there is no database {database!r} in {self.path}; create it first")

    def _get_collection(self, name: str, database_name: str = "default") -> Any:
        try:
            return self._open(database_name or "default", name).lite
        except RefusedError:
            return type(self._lite).get_collection(self._lite, name, database_name)

    def _cached(self, database: str, name: str) -> _Open | None:
        key = database, self._lite.resolve_collection_name(name, database)
        opened = self._collections.get(key)
        return opened if opened and self._lite._collections.get(key) is opened.lite else None

    def _open(self, database: str, name: str) -> _Open:
        if opened := self._cached(database, name):
            return opened
        with self._turn:
            if opened := self._cached(database, name):
                return opened
            self._require(database)
            name = self._lite.resolve_collection_name(name, database)
            if not self._exists(folder := self._folder(database, name)):
                raise RefusedError("the request", f"there is no collection {name!r}", _NOT_FOUND)
            is_fresh = (database, name) not in self._lite._collections
            if is_fresh:
                files.prepare(folder)
            try:
                collection = type(self._lite).get_collection(self._lite, name, database)
            except (OSError, MilvusLiteError, pa.ArrowException, KeyError) as error:
                raise files.unreadable(folder, error) from error
            _sync_before_manifest(collection._manifest, folder)
            opened = self._collections[database, name] = _Open(collection, files.Log(folder))
            if is_fresh:
                self._index(collection)
            return opened

    def _index(self, collection: Any) -> None:
        """Load a collection. Indexes are derived, so damaged ones are built again."""
        collection._wait_for_bg()
        with suppress(Exception):
            collection.load()
            segments = collection._segments_snapshot()
            if all(i.num_vectors == s.num_rows for s in segments for i in s.indexes.values()):
                return
        collection.release()
        files.remove_indexes(Path(collection.data_dir))
        try:
            collection.load()
        except (OSError, RuntimeError) as error:
            # A full disk must not keep anyone from reading the rows out.
            logger.warning("%r is scanned, as no index could be saved: %s", collection.name, error)
            files.remove_indexes(Path(collection.data_dir))
            collection._load_state = "loaded"

    def _refresh(self, opened: _Open) -> Rows:
        collection, rows = opened.lite, opened.rows
        sealed = self._sealed(collection, rows)
        if rows is None or sealed is not rows.sealed or opened.version != collection._next_seq:
            version = collection._next_seq
            rows = Rows(sealed, collection._memtable, collection.pk_field)
            opened.rows, opened.version = rows, version
        return rows

    def _sealed(self, collection: Any, former: Rows | None) -> SealedRows:
        known = former.sealed if former and former.memtable is collection._memtable else None
        # Since the last flush only a compaction can have come, which takes long and alters no row.
        if known and not collection._maintenance_lock.acquire(blocking=False):
            return known
        if not known:
            collection._maintenance_lock.acquire()
        try:
            segments = collection._segments_snapshot()
            if known and known.segments == segments:
                return known
            deleted = collection._delta_index.snapshot
        finally:
            collection._maintenance_lock.release()
        return SealedRows(segments, deleted, collection.pk_field, former.sealed if former else None)

    def _abandon(self, key: tuple[str, str]) -> None:
        """Forget a collection without closing it, so that it is next opened from its files.

        After a failed flush Lite's memory lacks rows that its log still has, and after a failed
        write its log hides all that follows. Closing it would flush, and delete that log.
        """
        self._collections.pop(key, None)
        if collection := self._lite._collections.pop(key, None):
            collection._bg_closed = True
            collection._bg_executor.shutdown()
            for sink in filter(None, (collection._wal._data_sink, collection._wal._delta_sink)):
                sink.raw.close()  # what it still buffers belongs to the failed write


def _sync_before_manifest(manifest: Any, folder: Path) -> None:
    """A manifest replaces the log that holds the same rows, so its files go to disk first."""
    synced = set(files.segments(folder, manifest._partitions))

    def save() -> None:
        named = set(files.segments(folder, manifest._partitions))
        for path in named - synced:
            files.sync_with_folders(path, folder)
        synced.clear()
        synced.update(named)
        type(manifest).save(manifest)

    manifest.save = save


def _serve(path: str) -> str:
    """Start Lite as pymilvus does, so that a ``MilvusClient`` of the same path shares it."""
    try:
        with servers._lock:
            if path not in servers._servers:
                servers._servers[path] = start_server_in_thread(path, "127.0.0.1", 0)
    except DataDirLockedError as error:
        raise StoreError(
            f"cannot open {path}: another process holds it, and Milvus Lite allows one at a time. "
            "Close that process's client, or use a Milvus server"
        ) from error
    except OSError as error:
        raise StoreError(f"cannot open {path}: {error}") from error
    return f"http://127.0.0.1:{servers._servers[path][2]}"


def folder_of(uri: str) -> str:
    """Resolved, so that two spellings of a path share one database."""
    path = Path(uri).expanduser()
    served = {Path(known).resolve(): known for known in list(servers._servers)}
    if path.resolve() in served:
        return str(served[path.resolve()])
    path = path.resolve() if path.resolve().suffix == ".db" else path.absolute()
    if path.is_file():
        raise StoreError(f"{path} is a file, and Milvus Lite 3 keeps a folder there; pick another")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise StoreError(f"cannot write to {path}: check that its folder exists and is writable")
    return str(path)
