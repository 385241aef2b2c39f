"""The changes of a collection, for a snapshot that follows it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import positions
from manifold_milvus.client.loading import adapter_for_memory, read_all
from manifold_milvus.engine import Scope
from manifold_milvus.errors import CollectionError
from manifold_milvus.snapshot import Changes
from manifold_milvus.store.collection import WHOLE_ROWS, Collection
from manifold_milvus.store.versions import UNKNOWN, Versions


@dataclass(frozen=True)
class Follower:
    """``run`` does some work on the collection, and ``held`` is what the snapshot has of it."""

    run: Callable[[Callable[[Collection], Changes]], Changes]
    scope_of: Callable[[Collection], Scope]
    held: Versions | None = None
    point_shape: tuple[int, ...] = ()
    checksum: str = ""
    adapter: Adapter | None = None

    def changes(self, collection: Collection) -> Changes:
        scope, shape = self.scope_of(collection), collection.manifold.point_shape
        current = collection.versions(scope)
        held = self.held or Versions(current.ids[:0], current.stamps[:0])
        if self.held and (shape, current.ids.dtype) != (self.point_shape, held.ids.dtype):
            raise CollectionError(
                f"{collection.name!r} now holds another kind of point or id; take a new snapshot"
            )
        # A row without a stamp may have changed.
        changed, _ = current.since(held._replace(stamps=held.stamps - (held.stamps == UNKNOWN)))
        written, _ = read_all(collection, scope, WHOLE_ROWS, changed)
        vanished = changed[positions(written.ids, changed) < 0]
        present = positions(vanished, current.ids) < 0
        now = Versions(current.ids[present], current.stamps[present])
        adapter = self.adapter if self.checksum == collection.checksum else None
        adapter = adapter or adapter_for_memory(collection, written.points)
        follower = replace(
            self, held=now, point_shape=shape, checksum=collection.checksum, adapter=adapter
        )
        return Changes(
            adapter,
            written,
            np.asarray(held.ids[positions(now.ids, held.ids) < 0]),
            {} if collection.is_attached else collection.layout.checks,
            partial(self.run, follower.changes),
        )
