"""All that is particular to format 1. See docs/format.md.

Its spec is in rows of a partition of their own, its rows have no stamps, and its partitions are
Milvus's own. A reindex brings such a collection to the current format.
"""

import logging
import threading
from collections.abc import Sequence

import numpy as np

from manifold_milvus.arrays import Array, Id, positions
from manifold_milvus.engine import METADATA, Columns, Description, Engine, Scope, objects, take
from manifold_milvus.errors import AccessDeniedError
from manifold_milvus.filters import EVERYTHING, Compare, Filter, Key, one_of
from manifold_milvus.records.ids import ID, RESERVED_PREFIX, id_array
from manifold_milvus.records.projection import Projection
from manifold_milvus.store import spec_storage
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.layout import PARTITION, STAMP, Fields
from manifold_milvus.store.spec import checksum
from manifold_milvus.store.versions import UNKNOWN, Versions

logger = logging.getLogger(__name__)

_SPEC_PARTITION = f"{RESERVED_PREFIX}spec"
NOT_THE_SPEC = ~one_of(PARTITION, [_SPEC_PARTITION])


def is_format_1(description: Description) -> bool:
    return STAMP not in description.by_name


def read_spec(engine: Engine, description: Description, fields: Fields) -> str | None:
    engine.load(description.address)

    def spec_id(part: int) -> Id:
        return -(2**63) + 1 + part if fields.id_type == "int" else f"{_SPEC_PARTITION}_{part}"

    def read(parts: range) -> list[str]:
        ids = id_array(map(spec_id, parts), fields.id_type)
        rows = engine.using(None, "Strong").fetch(Scope(description), ids, fields.points[:1])
        return list(rows[fields.points[0]])

    parts = read(range(1))
    count = parts[0].partition(":")[0] if parts else ""
    if count.isdecimal() and len(count) < 5:
        parts += read(range(1, int(count)))
    text = "".join(part.partition(":")[2] for part in parts)
    return text if checksum(text) == fields.checksum else None


class Format1Collection(Collection):
    """Stamps go into the metadata, and only during a reindex, which must know what has changed."""

    stamp_fields = ()  # type: ignore[assignment]

    def _everything(self) -> Scope:
        scope = Scope(self.description, partitions=self.partitions)
        if self.engine.capabilities.scopes_partitions:
            return scope
        return scope.where(NOT_THE_SPEC)

    def expired_ids(self, filter: Filter = EVERYTHING) -> Array:
        return self.as_ids(())

    def versions(self, scope: Scope | None = None) -> Versions:
        scope = scope or self.scope()
        ids = self.ids(scope)
        stamps = np.full(len(ids) + 1, UNKNOWN)
        if self.hold:
            rows = self.engine.scan(scope.where(Compare(Key(STAMP), ">", UNKNOWN)), [METADATA])
            stamps[positions(ids, rows[ID])] = [row[STAMP] for row in rows[METADATA]]
        return Versions(ids, stamps[:-1])

    def fetch(
        self,
        ids: Array,
        projection: Projection,
        scope: Scope | None = None,
        extra: Sequence[str] = (),
    ) -> Columns:
        columns = super().fetch(ids, projection, scope, extra)
        for row in columns.get(METADATA, ()):
            row.pop(STAMP, None)
        return columns | {STAMP: np.full(len(columns[ID]), UNKNOWN)}

    def prepare_to_write(self) -> None:
        """Copy the spec to where a TTL or a plain delete cannot take it."""
        value = self.properties.get(spec_storage.SPEC_PROPERTY)
        secured = self.engine.site.state(threading.Event, self.checksum)
        if secured.is_set() or not self.layout.text:
            return
        try:
            if value != (wanted := spec_storage.as_property(self.layout.text)):
                spec_storage.store_if_long(self.engine, self.layout.text, self.name)
                self.set_properties({spec_storage.SPEC_PROPERTY: wanted})
        except AccessDeniedError as error:
            logger.warning("the spec of %r stays in its rows alone: %s", self.name, error)
        secured.set()

    def put(self, columns: Columns, *, new: bool = False) -> None:
        columns = dict(columns)
        stamps = columns.pop(STAMP).tolist()
        if self.hold:
            pairs = zip(columns[METADATA], stamps, strict=True)
            columns[METADATA] = objects([row | {STAMP: stamp} for row, stamp in pairs])
        may_double = not new and len(self.partitions) > 1
        if may_double and not self.engine.capabilities.replaces_across_partitions:
            self._put_once(columns)
        else:
            self._put_in_partitions(columns, new=new)

    def _put_in_partitions(self, columns: Columns, *, new: bool = False) -> None:
        for partition in dict.fromkeys(columns[PARTITION]):
            rows = take(columns, columns[PARTITION] == partition)
            self.engine.put(self.description, rows, partition, new=new)

    def _put_once(self, columns: Columns) -> None:
        """A server replaces a row within one partition only, so other copies are removed after.

        Of two that processes write at once, the copy in the later partition by name stays.
        """
        for partition in dict.fromkeys(columns[PARTITION]):
            rows = take(columns, columns[PARTITION] == partition)
            before = self._copies_beside(partition, rows[ID])
            self._put_in_partitions(rows)
            losers: dict[str, list[Id]] = {}
            for id_, other in self._copies_beside(partition, rows[ID]):
                loser = other if (id_, other) in before else min(other, partition)
                losers.setdefault(loser, []).append(id_)
            for loser, ids in losers.items():
                self.engine.delete(self.description, self.as_ids(ids), loser)
            if losers:  # two moves in opposite directions remove each other's rows
                left = self.strongly().existing(rows[ID], Scope(self.description))
                self._put_in_partitions(take(rows, positions(left, rows[ID]) < 0))

    def _copies_beside(self, partition: str, ids: Array) -> set[tuple[Id, str]]:
        """Each id with each other partition that holds it."""
        others = tuple(name for name in self.reopened().partitions if name != partition)
        # One read gives one row for an id, so only then is each partition asked by itself.
        elsewhere = self.strongly().existing(ids, Scope(self.description, partitions=others))
        return {
            (id_, other)
            for other in others
            for id_ in self.existing(
                elsewhere, Scope(self.description, partitions=(other,))
            ).tolist()
        }
