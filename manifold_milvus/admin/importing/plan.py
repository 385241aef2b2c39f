"""The first pass of an import, which learns what the files hold and says what becomes of it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from manifold_milvus.adapters.fitting import sample_size
from manifold_milvus.admin.importing.checking import Piece
from manifold_milvus.admin.importing.numbering import next_free
from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidPointError
from manifold_milvus.formats.names import listed
from manifold_milvus.formats.options import Shape
from manifold_milvus.manifolds import Manifold
from manifold_milvus.progress import progress
from manifold_milvus.search.ids import is_whole

_MOST_REFITS = 50


@dataclass
class Plan:
    """With a random sample for each shape, and what the ids are like."""

    rows: int = 0
    shapes: Counter[Shape] = field(default_factory=Counter)
    samples: dict[Shape, tuple[Array, Array]] = field(default_factory=dict)
    all_whole: bool = True
    first_free_id: int = 0
    # For each of points, ids, metadata and left out: what it is, in order of first mention.
    accounts: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    # How many rows of each file have no ids.
    unnamed: Counter[Path] = field(default_factory=Counter)

    @classmethod
    def of(cls, pieces: Iterable[Piece], *, sampled: bool) -> Self:
        plan, random = cls(), np.random.default_rng(0)
        with progress("reading", None) as advance:
            for piece in pieces:
                points, shape = piece.chunk.points, piece.chunk.points.shape[1:]
                plan._note(piece)
                if sampled:
                    usable = np.delete(points, list(piece.chunk.problems), axis=0)
                    plan.samples[shape] = _reservoir(plan.samples.get(shape), usable, random)
                advance(len(points))
        return plan

    def lines(self, files_left_out: Iterable[str] = ()) -> dict[str, str]:
        self.accounts["left out"] |= dict.fromkeys(files_left_out)
        points, ids, metadata, left_out = (
            list(self.accounts[role]) for role in ("points", "ids", "metadata", "left out")
        )
        sizes = "; ".join(
            f"{count} of shape {shape}" for shape, count in self.shapes.most_common(3)
        )
        return {
            "points": f"{sizes or 'none'}, from {listed(points, 4)}",
            "ids": listed(ids, 4),
            "metadata": listed(metadata, 20),
            "left out": listed(left_out, 20),
        }

    def _note(self, piece: Piece) -> None:
        chunk, ids = piece.chunk, piece.chunk.ids or ()
        self.rows += len(chunk.points)
        self.shapes[chunk.points.shape[1:]] += len(chunk.points)
        self.all_whole &= all(map(is_whole, ids))
        self.first_free_id = max(self.first_free_id, next_free(ids))
        self.accounts["points"][chunk.points_from] = None
        self.accounts["ids"][chunk.ids_from if ids else "counted from the next free number"] = None
        self.accounts["left out"] |= dict.fromkeys(chunk.left_out)
        self.accounts["metadata"] |= {key: None for row in chunk.metadata or () for key in row}
        if piece.path and not ids and len(chunk.points):
            self.unnamed[piece.path] += len(chunk.points)


def _reservoir(
    kept: tuple[Array, Array] | None, points: Array, random: np.random.Generator
) -> tuple[Array, Array]:
    """A uniform sample of a stream: the points with the smallest random keys, and those keys."""
    keys, size = random.random(len(points)), sample_size(points.shape[1:])
    if kept is not None:
        entering = keys < (kept[0].max() if len(kept[0]) == size else 1)
        if not entering.any():
            return kept
        keys = np.append(kept[0], keys[entering])
        points = np.concatenate([kept[1], points[entering]])
    chosen = np.sort(np.argsort(keys)[:size])
    return keys[chosen], points[chosen]


def fit_despite_bad_rows(manifold: Manifold, sample: Array) -> tuple[Manifold, Array]:
    """The fitted manifold and the valid rows. Bad rows are reported later, with their place."""
    if sample.shape[1:] != manifold.point_shape:
        return manifold, sample[:0]
    rest = sample
    for _ in range(min(_MOST_REFITS, len(sample) // 2 + 1)):
        try:
            manifold = manifold.fit(rest)
            break
        except InvalidPointError as error:
            rest = np.delete(rest, error.index, axis=0)
    return manifold, np.delete(sample, list(manifold.problems(sample)), axis=0)
