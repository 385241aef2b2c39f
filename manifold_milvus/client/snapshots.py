"""Taking a snapshot of a collection, and fetching its changes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import positions
from manifold_milvus.client.base import Connected, scope_of
from manifold_milvus.client.loading import adapter_for_memory, read_all
from manifold_milvus.engine import Scope
from manifold_milvus.errors import AccessDeniedError, CollectionError
from manifold_milvus.schema import DEFAULT_PARTITION
from manifold_milvus.search.selection import Schema
from manifold_milvus.snapshot import Changes, Snapshot
from manifold_milvus.store.collection import WHOLE_ROWS, Collection
from manifold_milvus.store.fields import Scalar
from manifold_milvus.store.versions import Versions, with_fields
from manifold_milvus.telemetry import observed


class SnapshotVerbs(Connected):
    @observed
    def snapshot(
        self,
        collection_name: str,
        filter: str = "",
        *,
        filter_params: Mapping[str, Any] | None = None,
        partition_names: Sequence[str] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> Snapshot:
        """A copy of the matching rows in memory, with the same certified search.

        Its ``refresh`` fetches what has changed since.
        """
        run = partial(
            self.catalog.read, collection_name, timeout=timeout, consistency_level=consistency_level
        )
        follower = _Follower(run, scope_of(filter, filter_params, partition_names))
        return Snapshot(run(follower.changes))


@dataclass(frozen=True)
class _Follower:
    """``run`` does some work on the collection, and ``held`` is what the snapshot has of it."""

    run: Callable[..., Changes]
    scope_of: Callable[[Collection], Scope]
    held: Versions | None = None
    kind: object = None
    checksum: str = ""
    adapter: Adapter | None = None

    def changes(self, collection: Collection) -> Changes:
        collection = collection.caught_up()
        scope = self.scope_of(collection)
        kind = collection.manifold.point_shape, collection.spec.id_type
        if self.held and kind != self.kind:
            raise CollectionError(
                f"{collection.name!r} now holds another kind of point or id; take a new snapshot"
            )

        held = self.held or collection.no_versions
        if self.held:
            changed, removed = collection.edits(scope).since(held)
        else:
            changed, removed = collection.ids(scope), held.ids
        written, stamps = read_all(collection, scope, WHOLE_ROWS, changed)
        fresh = Versions(written.ids, with_fields(stamps, written.metadata))
        now = Versions.joined([held.without(changed, removed), fresh])

        adapter = self.adapter if self.checksum == collection.checksum else None
        adapter = adapter or adapter_for_memory(collection, written.points)
        follower = replace(self, held=now, kind=kind, checksum=collection.checksum, adapter=adapter)
        return Changes(
            adapter,
            written,
            removed=np.asarray(held.ids[positions(now.ids, held.ids) < 0]),
            declared={} if collection.is_attached else collection.layout.checks,
            schema=_schema(collection, scope),
            following=partial(self.run, follower.changes),
        )


def _schema(collection: Collection, scope: Scope) -> Schema:
    key = collection.description.key
    fields = {key.name: Scalar(key)} | collection.layout.scalars
    schema = Schema(
        key.name,
        fields,
        partitions=None,
        partition_key=collection.description.partition_key,
        ranks_by_inner_product=collection.ranks_by_inner_product,
    )
    try:
        names = list(collection.partitions)
    except AccessDeniedError:  # only a search by partition needs this privilege, and it says so
        return schema
    if len(names) == 1 or not collection.is_attached:  # it holds whatever the others do not
        names.remove(DEFAULT_PARTITION)
    if scope.partitions and collection.is_attached:  # its owner may have released the others
        names = [name for name in names if name in scope.partitions]
    partitions = {name: collection.ids(collection.scope(scope.filter, [name])) for name in names}
    return replace(schema, partitions=partitions)
