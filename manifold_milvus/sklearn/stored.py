"""The collections of estimators that keep their points in Milvus."""

import os
import secrets
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary

from filelock import FileLock

from manifold_milvus.arrays import Array
from manifold_milvus.client import ManifoldClient
from manifold_milvus.manifolds import Manifold
from manifold_milvus.uris import lacks_folder, lite_folder


class StoredFit:
    """A collection that equal fits of one process share. Other processes make their own."""

    _in_use: ClassVar[WeakValueDictionary[tuple[str, str, int], "StoredFit"]] = (
        WeakValueDictionary()
    )
    _lock = threading.RLock()

    def __init__(self, uri: str, content: str) -> None:
        self.name = f"sklearn_{content}_{secrets.token_hex(4)}"
        self._drop = weakref.finalize(self, drop_collection, uri, self.name, os.getpid())

    @classmethod
    def of(cls, uri: str, content: str, manifold: Manifold, points: Array) -> "StoredFit":
        uri = str(lite_folder(uri) or uri)
        with cls._lock, connect(uri) as client:
            key = uri, content, os.getpid()
            stored = cls._in_use.get(key)
            if stored is None or not client.has_collection(stored.name):
                stored = cls(uri, content)
                client.create_collection(stored.name, manifold, sample=points)
                client.insert(stored.name, points, ids=range(len(points)))
                cls._in_use[key] = stored
        return stored

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        self._drop.detach()  # the pickle may be opened at any later time
        return str, (self.name,)


def drop_collection(uri: str, name: str, owner: int) -> None:
    # A forked child leaves its parent's collections alone.
    if os.getpid() == owner and not lacks_folder(uri):
        with connect(uri) as client:
            client.drop_collection(name)


@contextmanager
def connect(uri: str) -> Iterator[ManifoldClient]:
    """A client for one call. Parallel jobs take turns at Lite, which allows one process."""
    turn: AbstractContextManager[Any] = nullcontext()
    if folder := lite_folder(uri):  # one lock object, since a drop can come in the midst of a call
        turn = FileLock(f"{folder}.lock", is_singleton=True)
    with turn, ManifoldClient(uri, token=os.environ.get("MILVUS_TOKEN", "")) as client:
        yield client
