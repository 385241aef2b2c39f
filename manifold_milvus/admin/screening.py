"""From the chunks of files to batches that are valid, labelled and worth a request."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from manifold_milvus.admin import labels
from manifold_milvus.admin.labels import Piece
from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError, InvalidPointError
from manifold_milvus.formats.source import rows_per_chunk
from manifold_milvus.manifolds import Manifold
from manifold_milvus.records.batch import Batch
from manifold_milvus.records.ids import as_ids
from manifold_milvus.records.metadata import as_metadata
from manifold_milvus.store.layout import DEFAULT_PARTITION
from manifold_milvus.store.spec import Spec


@dataclass(frozen=True)
class Rows:
    """``named`` marks the rows whose ids came from a file, not from counting."""

    batch: Batch
    partitions: Array
    named: Array


@dataclass
class Screen:
    spec: Spec
    skip_invalid: bool
    partition: str | None
    first_ids: Mapping[Path, int] = field(default_factory=dict)
    skipped: list[dict[str, Any]] = field(default_factory=list)

    def batches(self, pieces: Iterable[Piece]) -> Iterator[Rows]:
        """Small files are joined, since each request to a server waits for its clock."""
        waiting: list[Rows] = []
        count = 0
        for piece in pieces:
            waiting.append(rows := self._valid_rows(piece))
            count += len(rows.batch)
            if count >= rows_per_chunk(rows.batch.points[:1].size) // 2:
                yield _joined(waiting)
                waiting, count = [], 0
        if waiting:
            yield _joined(waiting)

    def _valid_rows(self, piece: Piece) -> Rows:
        chunk, source, manifold = piece.chunk, piece.source, self.spec.adapter.manifold
        count, id_type = len(chunk.points), self.spec.id_type
        good = sound_rows(manifold, piece, self.skipped if self.skip_invalid else None)
        first = piece.start + (self.first_ids.get(source.path, 0) if source.path else 0)
        try:
            ids = as_ids(
                labels.converted(chunk.ids or range(first, first + count), id_type), id_type
            )
            metadata = as_metadata(chunk.metadata, count)
        except InvalidInputError as error:
            raise InvalidInputError(
                f"{source.name}, counting from row {piece.start}: {error}"
            ) from None
        points = manifold.validate(chunk.points[good] if len(good) else [])
        own = chunk.partitions or [DEFAULT_PARTITION] * count
        return Rows(
            Batch(points, ids[good], [metadata[row] for row in good]),
            np.array([self.partition or own[row] for row in good], object),
            np.full(len(good), chunk.ids is not None),
        )


def sound_rows(manifold: Manifold, piece: Piece, skipped: list[dict[str, Any]] | None) -> Array:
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
        id_, file = chunk.ids[row] if chunk.ids else None, piece.source.name
        if skipped is None:
            named = "" if id_ is None else f"(id {id_!r}) "
            raise InvalidPointError(
                piece.start + row, f"of {file} {named}{problem}; or pass --skip-invalid"
            )
        skipped.append({"file": file, "row": piece.start + row, "id": id_, "problem": problem})
    return np.setdiff1d(np.arange(count), list(problems))


def _joined(parts: Sequence[Rows]) -> Rows:
    batches = [part.batch for part in parts]
    return Rows(
        Batch(
            np.concatenate([batch.points for batch in batches]),
            np.concatenate([batch.ids for batch in batches]),
            [row for batch in batches for row in batch.metadata],
        ),
        np.concatenate([part.partitions for part in parts]),
        np.concatenate([part.named for part in parts]),
    )
