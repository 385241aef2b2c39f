"""An open collection, and reading rows from it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import Array, draw, positions, spans
from manifold_milvus.engine import MESSAGE_BYTES, Engine, Hits, Scope, VectorQuery
from manifold_milvus.errors import (
    AccessDeniedError,
    InvalidInputError,
    RefusedError,
    ReplacedError,
    StaleError,
    StoreError,
)
from manifold_milvus.filters import parsing, tree
from manifold_milvus.filters.tree import EVERYTHING, Compare, Filter, Key, one_of
from manifold_milvus.progress import progress
from manifold_milvus.schema import DEFAULT_PARTITION, Columns, Description, IndexInfo
from manifold_milvus.search.batch import Batch
from manifold_milvus.search.history import ShortlistHistory
from manifold_milvus.search.ids import ID, RESERVED_PREFIX, id_array
from manifold_milvus.search.projection import Projection, Record
from manifold_milvus.store import creation, process, swap
from manifold_milvus.store.blueprint import TTL_PROPERTY, Blueprint
from manifold_milvus.store.build_table import LoadedBuild
from manifold_milvus.store.disk_cache import DiskCache
from manifold_milvus.store.layout import PARTITION, STAMP, Layout
from manifold_milvus.store.names import SPECTRAL_PROPERTY
from manifold_milvus.store.row_cache import RowCache
from manifold_milvus.store.versions import Versions, with_fields
from manifold_milvus.threads import map_ahead

logger = logging.getLogger(__name__)
T = TypeVar("T")

_ATTEMPTS = 8
WHOLE_ROWS = Projection(point=True, keys=None)


@dataclass
class Stores:
    """What a client holds for all its collections. ``spectral_bytes`` caps the φ that it loads."""

    engine: Engine
    rows: RowCache
    disk: DiskCache
    spectral_bytes: int

    def __post_init__(self) -> None:
        self.process = process.state_of(self.engine)


@dataclass
class Memory:
    """What a client's earlier searches of a collection have taught it."""

    stores: Stores
    shortlists: ShortlistHistory = field(default_factory=ShortlistHistory)
    build: LoadedBuild | None = None
    # The property of a build that could not be read, and when that was.
    lost_build: tuple[str, float] = ("", 0.0)
    loading: threading.Lock = field(default_factory=threading.Lock)


@dataclass(eq=False)
class Collection:
    """A collection as it was at ``checked_at``, seen through the settings of one call.

    ``name`` is its own, whichever alias it was opened by and wherever a swap has put it.
    """

    engine: Engine
    name: str
    description: Description
    layout: Layout
    vector_index: IndexInfo
    memory: Memory
    checked_at: float
    reopen: Callable[["Collection"], "Collection"]

    is_attached: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self.spec, self.manifold = self.layout.spec, self.layout.manifold
        self.adapter: Adapter = self.spec.adapter
        self.checksum, self.properties = self.layout.fields.checksum, self.description.properties
        seconds = self.properties.get(TTL_PROPERTY, "")
        self.ttl = (int(seconds) or None) if seconds.isdecimal() else None
        self.index = self.spec.index.as_found(self.vector_index)
        is_scanned = self.index.type == "FLAT" and not self.spec.hashes
        self.is_exact = is_scanned and self.engine.capabilities.exact
        # Whether its owner's searches let the lengths of directions count.
        self.ranks_by_inner_product = False
        # Whether its owner's searches rank as ours cannot prove.
        self.has_own_ranking = False
        # Listing partitions takes a request and a privilege, so it waits until they are needed.
        self._listed_partitions: list[str] = []

    @property
    def lock(self) -> swap.ReindexLock | None:
        return swap.ReindexLock.on(self.description)

    @property
    def partitions(self) -> tuple[str, ...]:
        found = self.description
        if found.partition_key or found.partition_count == 1:
            return (DEFAULT_PARTITION,)
        if not self._listed_partitions:
            self._listed_partitions[:] = sorted(self.engine.partitions(found.name))
        return tuple(n for n in self._listed_partitions if not n.startswith(RESERVED_PREFIX))

    @property
    def backlog(self) -> process.Backlog:
        return self.memory.stores.process.backlogs[self.checksum]

    @property
    def blueprint(self) -> Blueprint:
        """Without indexes on its points, whose fields have other names in any copy."""
        indexes, points = self.engine.indexes(self.description.name), self.layout.point_names
        return Blueprint.of(self.description, (own for own in indexes if own.field not in points))

    def reopened(self) -> "Collection":
        """As it is now, or the successor that a reindex has given it."""
        return self.reopen(self)

    def reopened_if_stale(self) -> "Collection":
        """Itself, for as long as its description may be relied on."""
        return self if self.engine.still_holds(self.checked_at) else self.reopened()

    def continues(self, former: "Collection") -> bool:
        return swap.continues(self.description, former.description)

    def run(
        self, work: Callable[["Collection"], T], afresh: Callable[[], "Collection"] | None = None
    ) -> T:
        """Do ``work``, and again if this collection was reindexed or released meanwhile.

        If an unrelated collection has taken its name, the work starts again on ``afresh()``.
        """
        collection = self
        for _ in range(_ATTEMPTS - 1):
            try:
                return work(collection)
            except (RefusedError, StaleError, InvalidInputError) as error:
                try:
                    collection = collection._recovered_from(error)
                except ReplacedError:
                    if afresh is None:
                        raise
                    collection = afresh()
        return work(collection)

    def _recovered_from(self, error: Exception) -> "Collection":
        """The collection on which to try again. It raises ``error`` if that would not help."""
        if isinstance(error, ReplacedError):
            raise error
        current = self.reopened()
        if isinstance(error, StaleError) or current._structure != self._structure:
            logger.debug("%r changed during a call, which is repeated: %s", self.name, error)
            return current
        try:
            if isinstance(error, RefusedError) and current.load():
                return current
        except AccessDeniedError as denial:
            error.add_note(f"The collection may be released. {denial}")
        raise error

    @property
    def _structure(self) -> object:
        found, build = self.description, self.properties.get(SPECTRAL_PROPERTY)
        return found.name, found.fields, found.partition_count, self.vector_index, build

    def load(self) -> bool:
        """Load whatever a restart, a rename or an administrator has released; say if any was."""
        engine, name = self.engine, self.description.name
        if not engine.is_loaded(name):
            engine.load(name, creation.wanted_replicas(self.description))
        elif not all(engine.is_loaded(name, own) for own in self._read_partitions):
            engine.load(name, engine.replicas(name))
        else:
            return False
        return True

    def flush(self, *, wait: bool = True) -> None:
        self.backlog.reset()
        self.engine.flush(self.description.name, wait=wait)

    def through(self, engine: Engine) -> Self:
        """With another call's settings, and all that has been worked out of it."""
        if engine is self.engine:
            return self
        view = copy(self)
        view.engine = engine
        return view

    def strongly(self) -> Self:
        """A view that sees every write that any client has had acknowledged."""
        return self.through(self.engine.using(None, "Strong"))

    def caught_up(self) -> Self:
        """A view in which many Strong reads share one wait for the server's clock."""
        return self.through(self.engine.caught_up())

    def set_properties(self, properties: Mapping[str, str]) -> None:
        self.engine.set_properties(self.description, properties)

    def parse(self, filter: str | None, params: Mapping[str, Any] | None) -> Filter:
        parsed = parsing.parse(filter, params, self.layout.bound)
        if parsed is EVERYTHING:
            return parsed
        if not self.is_attached:
            parsing.refuse_native_tests(parsed)
        return tree.rewritten(parsed, partial(self.engine.resolve, self.description))

    def scope(self, filter: Filter = EVERYTHING, partitions: Sequence[str] = ()) -> Scope:
        """The live rows that pass ``filter`` and lie in ``partitions``."""
        scope = Scope(self.description, filter, self._read_partitions)
        # Lite ignores a TTL, older servers wait for a compaction, and a copy would start it anew.
        if self.ttl and self.layout.fields.has_stamps:
            scope = scope.where(Compare(Key(STAMP), ">", max(0, time.time_ns() - self.ttl * 10**9)))
        if partitions:
            self.require_partitions(partitions)
            scope = scope.where(one_of(PARTITION, partitions))
        return scope

    @cached_property
    def _read_partitions(self) -> tuple[str, ...]:
        """Naming them makes a server refuse, rather than pass over, one that is released."""
        return () if self.description.partition_key else (DEFAULT_PARTITION,)

    def require_partitions(self, names: Sequence[str]) -> None:
        if self.description.partition_key and set(names) != {DEFAULT_PARTITION}:
            raise InvalidInputError(
                f"{self.name!r} is partitioned by its key {self.description.partition_key!r}, and "
                "has no named partitions; filter by that field"
            )
        missing = [n for n in names if n != DEFAULT_PARTITION and n not in self.partitions]
        if missing:  # another client may have just made them
            latest = self.reopened().partitions
            missing = [name for name in missing if name not in latest]
        if missing:
            raise InvalidInputError(
                f"{self.name!r} has no partition {missing[0]!r}; call create_partition first"
            )

    def count(self, scope: Scope | None = None) -> int:
        return self.engine.count(scope or self.scope())

    def count_among(self, ids: Array, scope: Scope | None = None) -> int:
        """More than there are ids if plain pymilvus has stored one twice."""
        scope, key = scope or self.scope(), self.description.key.name
        parts = (one_of(key, ids[part].tolist()) for part in spans(len(ids), 8192))
        return sum(self.count(scope.where(part)) for part in parts)

    def ids(self, scope: Scope | None = None, limit: int | None = None) -> Array:
        """In ascending order."""
        return self.engine.scan(scope or self.scope(), (), limit)[self.description.key.name]

    def versions(self) -> Versions:
        rows = self.scan(self.scope())
        return Versions(rows[ID], rows[STAMP])

    @property
    def no_versions(self) -> Versions:
        return Versions(self.as_ids(()), np.empty(0, np.int64))

    def edits(
        self,
        scope: Scope,
        extra: Sequence[str] = (),
        ids: Array | None = None,
        after_each_page: Callable[[], None] = lambda: None,
    ) -> Versions:
        """Versions that show every edit, since other tools change fields and keep the stamp."""
        parts, projection = [self.no_versions], self.layout.showing_changes(Projection(keys=None))
        for rows in self.pages(projection, scope, extra, ids):
            parts.append(self.edits_of(rows, extra))
            after_each_page()
        return Versions.joined(parts)

    def edits_of(self, rows: Columns, extra: Sequence[str] = ()) -> Versions:
        columns = self.layout.metadata(rows), *(rows[name].tolist() for name in extra)
        return Versions(rows[ID], with_fields(self.layout.stamps(rows), *columns))

    def strays(self) -> Iterator[str]:
        """Plain pymilvus can put rows into partitions of Milvus's own, where no read looks."""
        named = self._read_partitions
        for partition in sorted(set(self.partitions) - set(named)) if named else ():
            if count := self.count(Scope(self.description, partitions=(partition,))):
                yield (
                    f"another tool has put {count} rows of {self.name!r} into Milvus's partition "
                    f"{partition!r}, where they are not read; move them to {DEFAULT_PARTITION}"
                )

    def require_no_strays(self) -> None:
        if problem := next(self.strays(), None):
            raise StoreError(problem)

    def scan(self, scope: Scope, names: Sequence[str] = ()) -> Columns:
        """Every row's id and stamp, and some small columns, in ascending order of id."""
        return self.layout.keyed(self.engine.scan(scope, [*names, *self.layout.stamp_names]))

    @property
    def cache(self) -> RowCache | None:
        """Where its points can wait for later calls, if stamps vouch for them."""
        cache = self.memory.stores.rows
        return cache if cache.most_bytes and self.layout.fields.has_stamps else None

    def digests(self, ids: Array) -> Array:
        """A fingerprint of each id's point, or 0 if it has none."""
        found, digests = [ids[:0]], [np.empty(0, np.int64)]
        for rows in self.pages(Projection(point=True), ids=np.unique(ids)):
            found.append(rows[ID])
            digests.append(self.layout.digests(rows))
        return np.append(np.concatenate(digests), 0)[positions(np.concatenate(found), ids)]

    def search(
        self,
        scope: Scope,
        vectors: Array,
        count: int,
        efforts: Mapping[str, float],
        names: Sequence[str] = (),
    ) -> Hits:
        """The cheapest rows for each of some index vectors, with their stamps and some columns."""
        query = VectorQuery(
            self.vector_index,
            self.layout.query_vectors(vectors),
            count,
            self.index.search_params(count, efforts, self.engine.capabilities),
            [*names, *self.layout.stamp_names],
        )
        hits = self.engine.search(scope, query)
        return Hits(hits.counts, hits.scores, self.layout.keyed(hits.columns))

    def existing(self, ids: Array, scope: Scope | None = None) -> Array:
        return self.engine.fetch(scope or self.scope(), ids)[self.description.key.name]

    def fetch(
        self,
        ids: Array,
        projection: Projection,
        scope: Scope | None = None,
        extra: Sequence[str] = (),
    ) -> Columns:
        """The rows that exist, in the order of ``ids``, with their stamps."""
        fields = [*self.layout.names(projection), *extra, *self.layout.stamp_names]
        rows = self.engine.fetch(scope or self.scope(), ids, fields)
        return self.layout.usable(self.layout.keyed(rows))

    def scan_if_small(self, scope: Scope, projection: Projection) -> Columns | None:
        fields = [*self.layout.names(projection), *self.layout.stamp_names]
        rows = self.engine.scan_if_small(scope, fields)
        return None if rows is None else self.layout.usable(self.layout.keyed(rows))

    def pages(
        self,
        projection: Projection,
        scope: Scope | None = None,
        extra: Sequence[str] = (),
        ids: Array | None = None,
        task: str = "reading",
    ) -> Iterator[Columns]:
        """Every row, or those with ``ids``, in pages of bounded size. ``task`` labels the bar."""
        ids = self.ids(scope) if ids is None else ids
        reader = self.caught_up() if len(ids) > self.rows_per_page else self
        parts = (ids[part] for part in spans(len(ids), self.rows_per_page))
        fetch = partial(reader.fetch, projection=projection, scope=scope, extra=extra)
        with progress(task, len(ids)) as advance:
            for page in map_ahead(fetch, parts):
                if len(page[ID]):
                    yield page
                    advance(len(page[ID]))

    @property
    def rows_per_page(self) -> int:
        return max(1, MESSAGE_BYTES // (self.layout.point_bytes + 2048))

    def records(self, columns: Columns, projection: Projection) -> list[Record]:
        """Rows as users see them."""
        pairs = zip(columns[ID].tolist(), self.layout.entities(columns, projection), strict=True)
        return [self.layout.record(id_, entity, projection) for id_, entity in pairs]

    def sample(self, count: int) -> Batch:
        """A repeatable random choice of rows."""
        ids = self.ids()
        return self.layout.batch(self.fetch(ids[draw(len(ids), count)], Projection(point=True)))

    def as_ids(self, ids: Any) -> Array:
        return id_array(ids, self.spec.id_type)

    def require_own(self) -> None:
        """Called by whatever would change the collection's rows, schema or name."""

    def require_current_format(self) -> None:
        """Called by whatever would change its rows."""

    def put(self, columns: Columns, *, new: bool = False) -> None:
        """Store whole rows in one request.

        All go into Milvus's default partition, within which a server replaces a row in one step.
        Across its partitions, a race or a kill would leave two rows for an id.
        """
        self.engine.put(self.description, columns, new=new)

    def delete(self, ids: Array, filter: Filter | None = None) -> None:
        """Remove rows. If a ``filter`` chose them, only those go that still pass it."""
        scope = Scope(self.description)
        if filter is not None:
            # No other collection has this field, should one have taken the name by now.
            scope = scope.where(filter, Compare(Key(self.layout.fields.points[0]), ">=", ""))
        self.engine.delete(scope, ids)
