"""An open collection, and reading rows from it."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from manifold_milvus import filters
from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import Array, draw, spans
from manifold_milvus.engine import (
    DEFAULT_PARTITION,
    MESSAGE_BYTES,
    Columns,
    Description,
    Engine,
    Hits,
    IndexInfo,
    Scope,
    VectorQuery,
)
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.filters import EVERYTHING, Compare, Filter, Key, one_of
from manifold_milvus.manifolds import Manifold
from manifold_milvus.records.batch import Batch
from manifold_milvus.records.ids import ID, POINT, id_array
from manifold_milvus.records.projection import Projection
from manifold_milvus.search.certified import ShortlistHistory
from manifold_milvus.store.blueprint import TTL_PROPERTY, Blueprint
from manifold_milvus.store.disk_cache import DiskCache
from manifold_milvus.store.hold import Hold
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.layout import PARTITION, STAMP, Layout
from manifold_milvus.store.point_cache import PointCache
from manifold_milvus.store.shared_reads import SharedReads
from manifold_milvus.store.spec import Spec
from manifold_milvus.store.spectral import DEFAULT_SPECTRAL_BYTES
from manifold_milvus.store.versions import Versions

WHOLE_ROWS = Projection(point=True, keys=None)

Record = dict[str, Any]


@dataclass(frozen=True)
class Stores:
    """What a client holds for all its collections. ``spectral_bytes`` caps the φ that it loads."""

    engine: Engine
    points: PointCache = field(default_factory=PointCache)
    disk: DiskCache = field(default_factory=DiskCache)
    spectral_bytes: int = DEFAULT_SPECTRAL_BYTES


@dataclass
class Memory:
    """What a client's earlier searches of a collection have taught it."""

    stores: Stores
    shortlists: ShortlistHistory = field(default_factory=ShortlistHistory)
    # The share of recent candidates whose points were not in the cache.
    miss_rate: float = 1.0
    spectral: object = None
    shared_reads: SharedReads = field(default_factory=SharedReads)
    loading: threading.Lock = field(default_factory=threading.Lock)


@dataclass(frozen=True)
class Collection:
    """A collection as it was at ``checked_at``, seen through the settings of one call.

    ``name`` is its own, whichever alias it was opened by and wherever a swap has put it.
    """

    engine: Engine
    name: str
    description: Description
    layout: Layout
    indexes: tuple[IndexInfo, ...]
    partitions: tuple[str, ...]
    memory: Memory
    checked_at: float
    opener: Callable[[Engine], "Collection"]

    # The column that a search can ask for to learn its hits' stamps.
    stamp_fields = (STAMP,)
    is_attached = False

    @property
    def spec(self) -> Spec:
        return self.layout.spec

    @property
    def adapter(self) -> Adapter:
        return self.spec.adapter

    @property
    def manifold(self) -> Manifold:
        return self.adapter.manifold

    @property
    def checksum(self) -> str:
        return self.layout.fields.checksum

    @property
    def properties(self) -> Mapping[str, str]:
        return self.description.properties

    @property
    def hold(self) -> Hold | None:
        return Hold.on(self.description)

    @property
    def is_recent(self) -> bool:
        return time.monotonic() - self.checked_at < self.engine.capabilities.lease_seconds

    @property
    def ttl(self) -> int | None:
        seconds = self.properties.get(TTL_PROPERTY, "")
        return int(seconds) or None if seconds.isdecimal() else None

    @property
    def vector_index(self) -> IndexInfo:
        return next(index for index in self.indexes if index.field == self.layout.vector)

    @property
    def index(self) -> Index:
        """The spec's, unless an administrator has replaced it."""
        found, planned = self.vector_index, self.spec.index
        changed = any(found.params.get(k, value) != value for k, value in planned.params.items())
        if found.type == planned.milvus_type and not changed:
            return planned
        return Index(type=found.type, params=found.params)

    @property
    def is_exact(self) -> bool:
        return self.index.type == "FLAT" and not self.spec.hashes and self.engine.capabilities.exact

    @property
    def blueprint(self) -> Blueprint:
        return Blueprint.of(self.description, self.indexes)

    def reopened(self) -> "Collection":
        return self.opener(self.engine)

    def at_level(self, consistency_level: str) -> Self:
        return replace(self, engine=self.engine.using(None, consistency_level))

    def strongly(self) -> Self:
        """A view that sees every write that any client has had acknowledged."""
        return self.at_level("Strong")

    def set_properties(self, properties: Mapping[str, str]) -> None:
        self.engine.set_properties(self.description.address, properties)

    def parse(self, filter: str | None, params: Mapping[str, Any] | None) -> Filter:
        return filters.parse(filter, params, self.layout.bound)

    def scope(self, filter: Filter = EVERYTHING, partitions: Sequence[str] = ()) -> Scope:
        """The live rows that pass ``filter`` and lie in ``partitions``."""
        scope = self._everything().where(filter)
        if not partitions:
            return scope
        self.require_partitions(partitions)
        return scope.where(one_of(PARTITION, partitions))

    def expired_ids(self, filter: Filter = EVERYTHING) -> Array:
        living = self._everything()
        return self.ids(replace(living, filter=~living.filter).where(filter))

    def _everything(self) -> Scope:
        # Naming the partition makes a server refuse, rather than pass over, one that is released.
        named = () if self.description.partition_key else (DEFAULT_PARTITION,)
        scope = Scope(self.description, partitions=named)
        if not self.ttl:
            return scope
        # Lite ignores a TTL, older servers wait for a compaction, and a copy would start it anew.
        return scope.where(Compare(Key(STAMP), ">", max(0, time.time_ns() - self.ttl * 10**9)))

    def require_partitions(self, names: Sequence[str]) -> None:
        if self.description.partition_key and set(names) != {DEFAULT_PARTITION}:
            raise InvalidInputError(
                f"{self.name!r} is partitioned by its key {self.description.partition_key!r}, and "
                "has no named partitions; filter by that field"
            )
        missing = [name for name in names if name not in self.partitions]
        if missing and (missing := [n for n in missing if n not in self.reopened().partitions]):
            raise InvalidInputError(
                f"{self.name!r} has no partition {missing[0]!r}; call create_partition first"
            )

    def count(self, scope: Scope | None = None) -> int:
        return self.engine.count(scope or self.scope())

    def count_among(self, ids: Array, scope: Scope | None = None) -> int:
        """More than there are ids if plain pymilvus has stored one twice."""
        parts = (
            one_of(self.description.key.name, ids[part].tolist()) for part in spans(len(ids), 8192)
        )
        return sum(self.count((scope or self.scope()).where(part)) for part in parts)

    def ids(self, scope: Scope | None = None, limit: int | None = None) -> Array:
        """In ascending order."""
        return self.engine.scan(scope or self.scope(), (), limit)[self.description.key.name]

    def versions(self, scope: Scope | None = None) -> Versions:
        rows = self.engine.scan(scope or self.scope(), [STAMP])
        return Versions(rows[ID], rows[STAMP])

    def stamps(self, rows: Columns) -> Array:
        """What changes whenever a row's point does. Without a stamp, the rows hold their points."""
        return rows[STAMP] if self.stamp_fields else self.layout.digests(rows)

    def search(
        self,
        scope: Scope,
        vectors: Array,
        count: int,
        efforts: Mapping[str, float],
        *,
        with_points: bool = False,
    ) -> Hits:
        """The cheapest rows for each of some index vectors, with their stamps."""
        query = VectorQuery(
            self.vector_index,
            self.layout.query_vectors(vectors),
            count,
            self.index.search_params(count, efforts, self.engine.capabilities),
            [*self.stamp_fields, *self.layout.names(Projection(point=with_points))],
        )
        hits = self.engine.search(scope, query)
        return Hits(hits.counts, hits.scores, self.layout.keyed(hits.columns))

    def existing(self, ids: Array, scope: Scope | None = None) -> Array:
        return self.engine.fetch(scope or self.scope(), ids)[self.description.key.name]

    def homes(self, ids: Array) -> Columns:
        """The rows that any client has stored by now, with their partitions."""
        read = partial(self.strongly().fetch, projection=Projection(), extra=[PARTITION])
        return (
            self.memory.shared_reads.rows(ids, read)
            if self.engine.capabilities.shared
            else read(ids)
        )

    def fetch(
        self,
        ids: Array,
        projection: Projection,
        scope: Scope | None = None,
        extra: Sequence[str] = (),
    ) -> Columns:
        """The rows that exist, in the order of ``ids``, with their stamps."""
        fields = [*self.layout.names(projection), *self.stamp_fields, *extra]
        return self.layout.keyed(self.engine.fetch(scope or self.scope(), ids, fields))

    def pages(
        self,
        projection: Projection,
        scope: Scope | None = None,
        extra: Sequence[str] = (),
        ids: Array | None = None,
    ) -> Iterator[Columns]:
        """Every row, or those with ``ids``, in pages of bounded size."""
        ids, reader = self.ids(scope) if ids is None else ids, self
        if self.engine.consistency == "Strong" and len(ids) > self.rows_per_page:
            # One wait for the server's clock serves all the pages.
            self.engine.expect_unseen_writes(self.description)
            reader = self.at_level("Session")
        parts = (ids[part] for part in spans(len(ids), self.rows_per_page))
        fetch = partial(reader.fetch, projection=projection, scope=scope, extra=extra)
        return (page for page in self.engine.pipelined(fetch, parts) if len(page[ID]))

    @property
    def rows_per_page(self) -> int:
        return max(1, MESSAGE_BYTES // (self.layout.point_bytes + 2048))

    def records(self, columns: Columns, projection: Projection) -> list[Record]:
        """Rows as users see them."""
        records: list[Record] = [{ID: id_} for id_ in columns[ID].tolist()]
        if projection.point:
            for record, point in zip(records, self.layout.points(columns), strict=True):
                record[POINT] = self.manifold.present(point)
        if projection.metadata:
            for record, metadata in zip(
                records, self.layout.metadata(columns, projection), strict=True
            ):
                record |= projection.select(metadata) | record
        return records

    def sample(self, count: int) -> Batch:
        """A repeatable random choice of rows."""
        ids = self.ids()
        return self.layout.batch(self.fetch(ids[draw(len(ids), count)], Projection(point=True)))

    def as_ids(self, ids: Any) -> Array:
        return id_array(ids, self.spec.id_type)

    def require_own(self) -> None:
        """Called by whatever would change the collection's rows, schema or name."""

    def prepare_to_write(self) -> None:
        """Called before each write."""

    def put(self, columns: Columns, *, new: bool = False) -> None:
        """Store whole rows in one request.

        All go into Milvus's default partition, within which a server replaces a row in one step.
        Across its partitions, a race or a kill would leave two rows for an id.
        """
        self.engine.put(self.description, columns, new=new)
