"""From chunks to valid rows, and the writing of those that are not stored yet."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from manifold_milvus.arrays import Array, Id, positions
from manifold_milvus.errors import DuplicateIdError, InvalidInputError, InvalidPointError
from manifold_milvus.formats.chunks import Chunk
from manifold_milvus.formats.limits import rows_per_chunk
from manifold_milvus.manifolds import Manifold
from manifold_milvus.schema import DEFAULT_PARTITION
from manifold_milvus.search.batch import Batch
from manifold_milvus.search.ids import ID, as_ids, converted, is_whole
from manifold_milvus.search.metadata import as_metadata
from manifold_milvus.store.collection import WHOLE_ROWS, Collection
from manifold_milvus.store.fields import Scalar
from manifold_milvus.store.layout import PARTITION
from manifold_milvus.store.partitions import create_partition
from manifold_milvus.store.spec import Spec
from manifold_milvus.store.writer import taken, writing

# The bad rows that were passed over. Without such a list, a bad row is an error.
Skipped = list[dict[str, Any]] | None


class Rows(NamedTuple):
    """``named`` marks the rows whose ids came from a file, not from counting."""

    batch: Batch
    partitions: Array
    named: Array


def valid_points(manifold: Manifold, chunk: Chunk, skipped: Skipped) -> tuple[Array, list[int]]:
    """The points that are valid, and their rows."""
    count, shape = len(chunk.points), chunk.points.shape[1:]
    if shape == manifold.point_shape:
        problems = manifold.problems(chunk.points) | dict(chunk.problems)
    else:
        problem = f"has shape {shape}, and {manifold!r} takes {manifold.point_shape}"
        problems = dict.fromkeys(range(count), problem)
    for row, problem in sorted(problems.items()):
        id_, place = chunk.ids[row] if chunk.ids else None, chunk.start + row
        if skipped is None:
            named = "" if id_ is None else f"(id {id_!r}) "
            remedy = "; or pass `--skip-invalid`" if len(problems) < count or chunk.start else ""
            raise InvalidPointError(place, f"of {chunk.source} {named}{problem}{remedy}")
        skipped.append({"file": chunk.source, "row": place, "id": id_, "problem": problem})
    good = np.delete(np.arange(count), list(problems))
    return manifold.validate(chunk.points[good] if len(good) else []), good.tolist()


@dataclass
class RowWriter:
    """Without ``upsert``, a stored row that differs from the given one stops the import."""

    spec: Spec
    scalars: Mapping[str, Scalar]
    partition: str | None
    upsert: bool
    # For each file without ids: the ids of its rows.
    counted: Mapping[str, Array]
    # The ids that were ever counted for a file, and which no other file's own ids may replace.
    protected: Sequence[range]

    def batches(self, chunks: Iterable[Chunk], skipped: Skipped) -> Iterator[Rows]:
        """Small files are joined, since each request to a server waits for its clock."""
        waiting, count = list[Rows](), 0
        for chunk in chunks:
            waiting.append(self._valid_rows(chunk, skipped))
            count += len(chunk.points)
            if count >= rows_per_chunk(self.spec.adapter.manifold.point_shape) // 2:
                yield _joined(waiting)
                waiting, count = [], 0
        if waiting:
            yield _joined(waiting)

    def _valid_rows(self, chunk: Chunk, skipped: Skipped) -> Rows:
        points, good = valid_points(self.spec.adapter.manifold, chunk, skipped)
        count, id_type = len(chunk.points), self.spec.id_type
        given = chunk.ids or self.counted[chunk.source][chunk.start :][:count].tolist()
        checks = {name: partial(_declared_cell, scalar) for name, scalar in self.scalars.items()}
        try:
            ids = as_ids(converted(given, id_type), id_type)
            metadata = as_metadata(chunk.metadata, count, checks)
        except InvalidInputError as error:
            place = f"{chunk.source}, counting from row {chunk.start}"
            raise InvalidInputError(f"{place}: {error}") from None
        partitions = np.full(count, self.partition or chunk.partitions or "", object)
        batch = Batch(points, ids[good], [metadata[row] for row in good])
        return Rows(batch, partitions[good], np.full(len(good), bool(chunk.ids)))

    def new_rows(self, rows: Rows, collection: Collection) -> Array:
        """Those that are not yet stored as they are."""
        batch, is_new = rows.batch, np.ones(len(rows.batch), bool)
        if len(present := taken(collection, batch.ids)):
            found = collection.fetch(present, WHOLE_ROWS, extra=[PARTITION])
            stored, pack = collection.layout.batch(found), collection.manifold.pack
            points, stored_points = pack(batch.points), pack(stored.points)
            for place, row in enumerate(positions(batch.ids, found[ID]).tolist()):
                is_new[row] = not (
                    rows.partitions[row] in ("", found[PARTITION][place])
                    and points[row].tobytes() == stored_points[place].tobytes()
                    and _is_same(stored.metadata[place], batch.metadata[row])
                )
                if is_new[row]:
                    self._require_replaceable(batch.ids.item(row), named=rows.named[row])
        return np.flatnonzero(is_new)

    def _require_replaceable(self, id_: Id, *, named: bool) -> None:
        if named and is_whole(id_) and any(int(id_) in own for own in self.protected):
            raise DuplicateIdError(
                f"the id {id_!r} was counted for a row of another file; pass `--renumber`"
            )
        if not self.upsert:
            option = "--renumber" if named else "--append"
            raise DuplicateIdError(
                f"the id {id_!r} is stored with another point, metadata or partition; pass "
                f"`--upsert` to replace it, or to store a file's rows as new ones, `{option}`"
            )

    def write(self, rows: Rows, collection: Collection) -> int:
        with writing(collection, more_to_come=True) as writer:
            fresh = writer.read(partial(self.new_rows, rows))
            for partition in dict.fromkeys(rows.partitions):
                if partition and partition not in writer.collection.partitions:
                    create_partition(writer, partition)
                part = rows.batch.take(fresh[rows.partitions[fresh] == partition])
                if self.upsert:
                    writer.upsert(part, partition or None)
                else:
                    writer.put(part, [partition or DEFAULT_PARTITION] * len(part))
        return len(fresh)


def _joined(parts: Sequence[Rows]) -> Rows:
    batches, partitions, named = zip(*parts, strict=True)
    return Rows(Batch.join(batches), np.concatenate(partitions), np.concatenate(named))


def _declared_cell(scalar: Scalar, value: Any) -> Any:
    """A file does not say that its 17 is a name, or its 17.0 a whole number."""
    if scalar.kind == "str" and type(value) is int:
        value = str(value)
    elif scalar.kind == "int" and type(value) is float and value.is_integer():
        value = int(value)
    return scalar.checked(value)


def _is_same(stored: Any, given: Any) -> bool:
    """To Python 1 equals True, and to a filter it does not."""
    if stored != given:
        return False
    if isinstance(stored, dict):
        return all(_is_same(value, given[key]) for key, value in stored.items())
    if isinstance(stored, list):
        return all(map(_is_same, stored, given))
    return isinstance(stored, bool) == isinstance(given, bool)
