"""The first pass of an import, which learns what a new collection should be like."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from manifold_milvus.adapters.fitting import sample_size
from manifold_milvus.admin import labels
from manifold_milvus.admin.labels import Piece
from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidPointError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.progress import progress

_MOST_REFITS = 50


@dataclass
class Survey:
    """A random sample for each shape, and what the ids are like."""

    rows: int = 0
    shapes: Counter[tuple[int, ...]] = field(default_factory=Counter)
    samples: dict[tuple[int, ...], tuple[Array, Array]] = field(default_factory=dict)
    all_whole: bool = True
    first_free_id: int = 0

    @classmethod
    def of(cls, pieces: Iterable[Piece], *, sampled: bool) -> Self:
        survey, random = cls(), np.random.default_rng(0)
        with progress("reading", None) as advance:
            for piece in pieces:
                points, ids = piece.chunk.points, piece.chunk.ids
                survey.rows += len(points)
                survey.all_whole &= all(map(labels.is_whole, ids or ()))
                survey.first_free_id = max(survey.first_free_id, labels.next_free(ids or ()))
                if sampled:
                    shape = points.shape[1:]
                    survey.shapes[shape] += len(points)
                    usable = np.delete(points, list(piece.chunk.problems), axis=0)
                    survey.samples[shape] = _reservoir(survey.samples.get(shape), usable, random)
                advance(len(points))
        return survey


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
