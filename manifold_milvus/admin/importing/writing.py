"""Writing those rows of an import that are not stored yet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from manifold_milvus.admin.importing.checking import ImportBatch
from manifold_milvus.arrays import Array, Id
from manifold_milvus.errors import DuplicateIdError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.schema import DEFAULT_PARTITION
from manifold_milvus.search.batch import Batch
from manifold_milvus.search.ids import ID, is_whole
from manifold_milvus.store.collection import WHOLE_ROWS, Collection
from manifold_milvus.store.layout import PARTITION
from manifold_milvus.store.partitions import create_partition
from manifold_milvus.store.writer import taken, writing


@dataclass(frozen=True)
class RowWriter:
    """Without ``upsert``, a stored row that differs from the given one stops the import."""

    upsert: bool
    # The ids that were counted for files, and which no other file's own ids may replace.
    counted: Sequence[range] = ()

    def new_rows(self, collection: Collection, given: ImportBatch) -> Array:
        """The rows that are not yet stored as they are."""
        batch, partitions = given.batch, given.partitions
        if not len(present := taken(collection, batch.ids)):
            return np.arange(len(batch))
        manifold = collection.manifold
        rows = collection.fetch(present, WHOLE_ROWS, extra=[PARTITION])
        stored = collection.layout.batch(rows)
        partition_of = dict(zip(rows[ID].tolist(), rows[PARTITION], strict=True))
        held, fresh = dict(_contents(manifold, stored)), []
        for row, (id_, content) in enumerate(_contents(manifold, batch)):
            in_place = partitions[row] in ("", partition_of.get(id_))
            if in_place and _is_same(held.get(id_), content):
                continue
            if id_ in held:
                self._require_replaceable(id_, named=given.named[row])
            fresh.append(row)
        return np.array(fresh, int)

    def _require_replaceable(self, id_: Id, *, named: bool) -> None:
        if named and is_whole(id_) and any(int(id_) in own for own in self.counted):
            raise DuplicateIdError(
                f"the id {id_!r} was counted for a row of another file; pass `--renumber`"
            )
        if not self.upsert:
            option = "--renumber" if named else "--append"
            raise DuplicateIdError(
                f"the id {id_!r} is stored with another point, metadata or partition; pass "
                f"`--upsert` to replace it, or to store a file's rows as new ones, `{option}`"
            )

    def write(self, rows: ImportBatch, collection: Collection) -> int:
        batch, partitions = rows.batch, rows.partitions
        with writing(collection, more_to_come=True) as writer:
            fresh = writer.read(lambda current: self.new_rows(current, rows))
            for partition in dict.fromkeys(partitions):
                if partition and partition not in writer.collection.partitions:
                    create_partition(writer, partition)
                part = batch.take(fresh[partitions[fresh] == partition])
                if self.upsert:
                    writer.upsert(part, partition or None)
                else:
                    writer.put(part, [partition or DEFAULT_PARTITION] * len(part))
        return len(fresh)


def _contents(manifold: Manifold, batch: Batch) -> Iterator[tuple[Id, tuple[bytes, Any]]]:
    """Each id with its point and metadata, in a form that compares exactly."""
    points = map(np.ndarray.tobytes, manifold.pack(batch.points))
    return zip(batch.ids.tolist(), zip(points, batch.metadata, strict=True), strict=True)


def _is_same(stored: Any, given: Any) -> bool:
    """To Python 1 equals True, and to a filter it does not."""
    if stored != given:
        return False
    if isinstance(stored, dict):
        return all(_is_same(value, given[key]) for key, value in stored.items())
    if isinstance(stored, list | tuple):
        return all(map(_is_same, stored, given))
    return isinstance(stored, bool) == isinstance(given, bool)
