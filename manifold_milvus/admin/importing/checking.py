"""From the chunks of files to batches that are valid, labelled and worth a request."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError, InvalidPointError
from manifold_milvus.formats.chunks import Chunk
from manifold_milvus.formats.limits import rows_per_chunk
from manifold_milvus.manifolds import Manifold
from manifold_milvus.search.batch import Batch
from manifold_milvus.search.ids import as_ids, converted
from manifold_milvus.search.metadata import as_metadata
from manifold_milvus.store.fields import Scalar
from manifold_milvus.store.spec import Spec


@dataclass(frozen=True)
class Piece:
    """A chunk, and where in its file or collection it starts."""

    source: str
    path: Path | None
    start: int
    chunk: Chunk


@dataclass(frozen=True)
class ImportBatch:
    """``named`` marks the rows whose ids came from a file, not from counting."""

    batch: Batch
    partitions: Array
    named: Array


@dataclass
class RowCheck:
    spec: Spec
    skip_invalid: bool
    partition: str | None
    scalars: Mapping[str, Scalar]
    # For each file without ids: the ids of its rows.
    counted_ids: Mapping[Path, Array]
    skipped: list[dict[str, Any]] = field(default_factory=list)

    def batches(self, pieces: Iterable[Piece]) -> Iterator[ImportBatch]:
        """Small files are joined, since each request to a server waits for its clock."""
        waiting: list[ImportBatch] = []
        count = 0
        for piece in pieces:
            waiting.append(rows := self._valid_rows(piece))
            count += len(rows.batch)
            if count >= rows_per_chunk(rows.batch.points[:1].size) // 2:
                yield _joined(waiting)
                waiting, count = [], 0
        if waiting:
            yield _joined(waiting)

    def _valid_rows(self, piece: Piece) -> ImportBatch:
        chunk, manifold = piece.chunk, self.spec.adapter.manifold
        count = len(chunk.points)
        good = good_rows(manifold, piece, self.skipped if self.skip_invalid else None)
        checks = {name: partial(_declared_cell, scalar) for name, scalar in self.scalars.items()}
        try:
            ids, metadata = self._ids(piece), as_metadata(chunk.metadata, count, checks)
        except InvalidInputError as error:
            raise InvalidInputError(
                f"{piece.source}, counting from row {piece.start}: {error}"
            ) from None
        points = manifold.validate(chunk.points[good] if len(good) else [])
        partitions = np.full(count, self.partition or "", object)
        if chunk.partitions and not self.partition:
            partitions[:] = chunk.partitions
        batch = Batch(points, ids[good], [metadata[row] for row in good.tolist()])
        return ImportBatch(batch, partitions[good], np.full(len(good), chunk.ids is not None))

    def _ids(self, piece: Piece) -> Array:
        ids, id_type = piece.chunk.ids or [], self.spec.id_type
        if not ids and piece.path and piece.path in self.counted_ids:
            ids = self.counted_ids[piece.path][piece.start :][: len(piece.chunk.points)].tolist()
        return as_ids(converted(ids, id_type), id_type)


def _declared_cell(scalar: Scalar, value: Any) -> Any:
    """A file does not say that its 17 is a name, or its 17.0 a whole number."""
    if scalar.kind == "str" and type(value) is int:
        value = str(value)
    elif scalar.kind == "int" and type(value) is float and value.is_integer():
        value = int(value)
    return scalar.checked(value)


def good_rows(manifold: Manifold, piece: Piece, skipped: list[dict[str, Any]] | None) -> Array:
    """The valid rows of a piece. The others are listed in ``skipped``, or without it refused."""
    chunk, count = piece.chunk, len(piece.chunk.points)
    if chunk.points.shape[1:] == manifold.point_shape:
        problems = manifold.problems(chunk.points) | dict(chunk.problems)
    else:
        problem = (
            f"has shape {chunk.points.shape[1:]}, and {manifold!r} takes {manifold.point_shape}"
        )
        problems = dict.fromkeys(range(count), problem)
    for row, problem in sorted(problems.items()):
        id_, file = chunk.ids[row] if chunk.ids else None, piece.source
        if skipped is None:
            named = "" if id_ is None else f"(id {id_!r}) "
            problem = problem.replace("such as shrinkage=0.05", "such as `--shrinkage 0.05`")
            if len(problems) < count or piece.start:
                problem += "; or pass `--skip-invalid`"
            raise InvalidPointError(piece.start + row, f"of {file} {named}{problem}")
        skipped.append({"file": file, "row": piece.start + row, "id": id_, "problem": problem})
    return np.delete(np.arange(count), list(problems))


def _joined(parts: Sequence[ImportBatch]) -> ImportBatch:
    return ImportBatch(
        Batch.join([part.batch for part in parts]),
        np.concatenate([part.partitions for part in parts]),
        np.concatenate([part.named for part in parts]),
    )
