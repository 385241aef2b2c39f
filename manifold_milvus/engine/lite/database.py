"""The collections of a Lite in this process: opening them safely, and reading their rows."""

import errno
import json
import logging
import shutil
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
from milvus_lite.adapter.grpc.servicer import MilvusServicer
from milvus_lite.exceptions import MilvusLiteError

from manifold_milvus.engine.lite import files
from manifold_milvus.engine.lite.rows import Rows, SealedRows
from manifold_milvus.errors import RefusedError, StoreError, UnreachableError

logger = logging.getLogger(__name__)

_GLANCE_SECONDS = 0.005
_RENAMING = "renaming.json"


@dataclass
class _Open:
    """An open collection. ``rows`` were read when its next write had the number ``version``."""

    lite: Any
    log: files.Log
    rows: Rows | None = None
    version: int = -1
    # A write that began at this version is under way, so the rows before it are still current.
    writing_from: int | None = None

    def current_rows(self) -> Rows | None:
        return self.rows if self.version in (self.writing_from, self.lite._next_seq) else None


class Database:
    """One folder, shared by all its clients. Whoever changes it has the turn."""

    def __init__(self, lite: Any, root: Path) -> None:
        self._lite, self._root = lite, root
        self.servicer = MilvusServicer(lite)
        self._turn = threading.RLock()
        self._collections: dict[tuple[str, str], _Open] = {}
        # Lite's collections have no ids, and a name does not say that one is still the same.
        self._ids: defaultdict[tuple[str, str], int] = defaultdict(count(1).__next__)
        lite.get_collection = self._get_collection
        self._finish_rename()

    @property
    def is_closed(self) -> bool:
        return bool(self._lite.closed)

    @contextmanager
    def turn(self, timeout: float | None) -> Iterator[None]:
        seconds = -1 if timeout is None else min(timeout, threading.TIMEOUT_MAX)
        if not self._turn.acquire(timeout=seconds):
            raise _busy(seconds)
        try:
            yield
        finally:
            self._turn.release()

    # Reading

    def names(self, db_name: str) -> list[str]:
        """Also of those that are damaged, and without opening any."""
        self._require(db_name)
        folders = Path(self._lite._collections_root(db_name)).glob("*")
        return sorted(folder.name for folder in folders if files.is_collection(folder))

    def has(self, db_name: str, name: str) -> bool:
        if self._cached(db_name, name):
            return True
        return files.is_collection(self._folder(*self._key(db_name, name)))

    def id_of(self, db_name: str, name: str) -> int:
        return self._ids[db_name, name] if name else 0

    def collection(self, db_name: str, name: str) -> Any:
        """Lite's own object, or an error that says why the files cannot be opened."""
        return self._open(db_name, name).lite

    def rows(self, db_name: str, name: str, timeout: float) -> Rows:
        """What a collection holds. A reader waits for no long write, and holds up no writer."""
        for _ in range(max(1, int(timeout / _GLANCE_SECONDS))):
            opened = self._cached(db_name, name)
            current = opened.current_rows() if opened else None
            if self._turn.acquire(timeout=0 if current else _GLANCE_SECONDS):
                try:
                    opened = self._open(db_name, name)
                    if opened.lite.load_state != "loaded":
                        _load(opened.lite)
                    return self._refresh(opened, self.id_of(db_name, opened.lite.name))
                finally:
                    self._turn.release()
            if current:
                return current
        raise _busy(timeout)

    def _refresh(self, opened: _Open, id_: int) -> Rows:
        collection, rows = opened.lite, opened.rows
        sealed = _sealed(collection, rows)
        if rows is None or sealed is not rows.sealed or opened.version != collection._next_seq:
            version = collection._next_seq
            rows = Rows(id_, sealed, collection._memtable, collection.pk_field)
            opened.rows, opened.version = rows, version
        return rows

    # Changing, with the turn

    @contextmanager
    def changing(self, db_name: str, name: str, *, slow: bool) -> Iterator[None]:
        """Around a change of a collection. Once it ends without an error, it is on disk."""
        key = self._key(db_name, name)
        opened = self._open(*key)
        if slow and opened.rows:  # so that readers need not wait for it
            self._refresh(opened, self.id_of(*key))
        opened.writing_from = opened.lite._next_seq
        try:
            yield
            if self._lite._collections.get(key) is opened.lite:
                log = opened.lite._wal
                opened.log.acknowledge(log.data_path, log.delta_path)
            else:
                self._collections.pop(key, None)
        except BaseException:
            self.abandon(*key)
            raise
        finally:
            opened.writing_from = None

    def abandon(self, db_name: str, name: str) -> None:
        """Forget a collection without closing it, so that it is next opened from its files.

        After a failed flush Lite's memory lacks rows that its log still has, and after a failed
        write its log hides all that follows. Closing it would flush, and delete that log.
        """
        key = self._key(db_name, name)
        self._collections.pop(key, None)
        if collection := self._lite._collections.pop(key, None):
            collection._bg_closed = True
            collection._bg_executor.shutdown()
            for sink in filter(None, (collection._wal._data_sink, collection._wal._delta_sink)):
                sink.raw.close()  # what it still buffers belongs to the failed write

    def drop(self, db_name: str, name: str) -> None:
        """In one step, and without the flush that a full disk would fail."""
        self._require(db_name)
        key = self._key(db_name, name)
        if not self.has(*key):
            return
        self.abandon(*key)
        self._ids.pop(key, None)
        for alias in self._lite.list_aliases(key[1], db_name):
            self._lite.drop_alias(alias, db_name)
        # Lite empties this folder when it starts, should we be killed first.
        trash = Path(self._lite._database_staging_root(), uuid.uuid4().hex)
        folder = self._folder(*key)
        folder.rename(trash)
        files.sync(folder.parent)
        self.sync_names(db_name, ())
        shutil.rmtree(trash)

    def clear_remains(self, db_name: str, name: str) -> None:
        """An interrupted creation leaves a folder that keeps its name taken."""
        folder = self._folder(db_name, name)
        if folder.exists() and not files.is_collection(folder):
            shutil.rmtree(folder)

    @contextmanager
    def renaming(self, db_name: str, name: str, new_name: str) -> Iterator[None]:
        """Lite moves the aliases after the folder, so a note says what a kill has left undone."""
        key = self._key(db_name, name)
        files.write_durably(self._root / _RENAMING, json.dumps([*key, new_name]))
        try:
            yield
        finally:
            self._finish_rename()

    def _finish_rename(self) -> None:
        note = self._root / _RENAMING
        if not note.exists():
            return
        db_name, name, new_name = json.loads(note.read_text())
        if not self._folder(db_name, name).exists() and self.has(db_name, new_name):
            self._ids.pop((db_name, name), None)
            for alias in self._lite.list_aliases(name, db_name):
                self._lite.alter_alias(new_name, alias, db_name)
            self._lite._save_aliases(db_name)
            self.sync_names(db_name, [new_name])
        note.unlink()

    def sync_names(self, db_name: str, names: Iterable[str]) -> None:
        """Lite syncs neither its aliases nor the folders in which it creates and renames."""
        folders = [self._folder(*self._key(db_name, name)) for name in names]
        for path in (Path(self._lite._aliases_path(db_name)), *folders):
            if path.exists():
                files.sync_with_folders(path, self._root)

    # Opening

    def _key(self, db_name: str, name: str) -> tuple[str, str]:
        return db_name, self._lite.resolve_collection_name(name, db_name)

    def _folder(self, db_name: str, name: str) -> Path:
        self._lite._validate_name(name)
        return Path(self._lite._collection_dir(name, db_name))

    def _require(self, db_name: str) -> None:
        if not self._lite.has_database(db_name):
            raise StoreError(f"there is no database {db_name!r} in {self._root}; create it first")

    def _get_collection(self, name: str, database_name: str = "default") -> Any:
        """In the place of Lite's method, so that its own code opens collections as we do."""
        if self.has(database_name or "default", name):
            return self.collection(database_name or "default", name)
        return type(self._lite).get_collection(self._lite, name, database_name)

    def _cached(self, db_name: str, name: str) -> _Open | None:
        key = self._key(db_name, name)
        opened = self._collections.get(key)
        return opened if opened and self._lite._collections.get(key) is opened.lite else None

    def _open(self, db_name: str, name: str) -> _Open:
        if opened := self._cached(db_name, name):
            return opened
        with self._turn:
            return self._cached(db_name, name) or self._open_files(*self._key(db_name, name))

    def _open_files(self, db_name: str, name: str) -> _Open:
        self._require(db_name)
        folder = self._folder(db_name, name)
        if not files.is_collection(folder):
            reason = f"there is no collection {name!r}"
            raise RefusedError("the request", reason, RefusedError.COLLECTION_NOT_FOUND)
        is_fresh = (db_name, name) not in self._lite._collections
        if is_fresh:
            files.prepare(folder)
        try:
            collection = type(self._lite).get_collection(self._lite, name, db_name)
        except (OSError, MilvusLiteError, pa.ArrowException, KeyError) as error:
            raise files.unreadable(folder, error) from error
        _sync_before_manifest(collection._manifest, folder)
        if is_fresh:
            _load(collection)
        opened = self._collections[db_name, name] = _Open(collection, files.Log(folder))
        return opened


def _busy(seconds: float) -> UnreachableError:
    return UnreachableError(f"Milvus Lite was busy for {seconds:g} s; raise timeout")


def _load(collection: Any) -> None:
    """Indexes are derived from the rows, so damaged ones are built again."""
    collection._wait_for_bg()
    if _loads_whole(collection):
        return
    collection.release()
    files.remove_indexes(Path(collection.data_dir))
    if not _loads_whole(collection):
        # A full disk must not keep anyone from reading the rows out.
        logger.warning("%r is scanned, as its index could not be saved", collection.name)
        files.remove_indexes(Path(collection.data_dir))
        collection._load_state = "loaded"


def _loads_whole(collection: Any) -> bool:
    try:
        collection.load()
    except (RuntimeError, ValueError, KeyError):  # how faiss and Lite report a bad file
        return False
    except OSError as error:
        if error.errno not in (None, errno.ENOSPC, errno.EDQUOT):
            raise
        return False
    return all(
        index.num_vectors == segment.num_rows
        for segment in collection._segments_snapshot()
        for index in segment.indexes.values()
    )


def _sealed(collection: Any, former: Rows | None) -> SealedRows:
    known = former.sealed if former and former.memtable is collection._memtable else None
    # Since the last flush only a compaction can have come, which takes long and alters no row.
    if not collection._maintenance_lock.acquire(blocking=known is None):
        assert known is not None
        return known
    try:
        segments = collection._segments_snapshot()
        if known and known.segments == segments:
            return known
        deleted = collection._delta_index.snapshot
    finally:
        collection._maintenance_lock.release()
    return SealedRows(segments, deleted, collection.pk_field, former.sealed if former else None)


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
