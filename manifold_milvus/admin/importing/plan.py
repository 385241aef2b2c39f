"""The first pass of an import, which learns what the files hold and says what becomes of it."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from manifold_milvus.adapters.fitting import sample_size
from manifold_milvus.admin.importing.numbering import next_free
from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError, InvalidPointError
from manifold_milvus.formats.chunks import Chunk
from manifold_milvus.formats.names import listed
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice
from manifold_milvus.progress import progress
from manifold_milvus.search.ids import is_whole
from manifold_milvus.store.layout import stored_width

_MOST_REFITS = 50


class Plan:
    """What the points and ids are like, and if ``sampled`` a random sample for each shape."""

    def __init__(self, chunks: Iterable[Chunk], left_out: Sequence[str], *, sampled: bool) -> None:
        self.all_whole, self.first_free_id = True, 0
        # How many rows of each file have no ids.
        self.unnamed = Counter[str]()
        self._shapes = Counter[tuple[int, ...]]()
        self._samples = dict[tuple[int, ...], tuple[Array, Array]]()
        # What each is, in order of first mention.
        points, ids, metadata, unused = (Counter[str]() for _ in range(4))
        random = np.random.default_rng(0)
        with progress("reading", None) as advance:
            for chunk in chunks:
                count, shape = len(chunk.points), chunk.points.shape[1:]
                self._shapes[shape] += count
                if chunk.ids:
                    self.all_whole &= all(map(is_whole, chunk.ids))
                    self.first_free_id = max(self.first_free_id, next_free(chunk.ids))
                else:
                    self.unnamed[chunk.source] += count
                if sampled:
                    usable = np.delete(chunk.points, list(chunk.problems), axis=0)
                    self._samples[shape] = _reservoir(self._samples.get(shape), usable, random)
                points[chunk.points_from] += 1
                ids[chunk.ids_from if chunk.ids else "counted from the next free number"] += 1
                metadata.update(key for row in chunk.metadata or () for key in row)
                unused.update(chunk.left_out)
                advance(count)
        self.rows = self._shapes.total()
        sizes = "; ".join(f"{n} of shape {shape}" for shape, n in self._shapes.most_common(3))
        self.lines = {
            "points": f"{sizes or 'none'}, from {listed([*points], 4)}",
            "ids": listed([*ids], 4),
            "metadata": listed([*metadata], 20),
            "left out": listed([*unused, *left_out], 20),
        }

    def fitted(self, choice: ManifoldChoice) -> tuple[Manifold, Array]:
        """The manifold of the usual shape, and valid points. Bad rows are reported later."""
        if not self.rows:
            raise InvalidInputError("there are no points to import")
        ((shape, _),) = self._shapes.most_common(1)
        try:
            manifold = choice.sized(shape)
        except InvalidInputError as error:
            raise InvalidInputError(f"{error} (the points have shape {shape})") from None
        stored_width(manifold)  # it refuses points that are too large, before the fit
        rest = sample = self._samples[shape][1]
        if shape != manifold.point_shape:
            return manifold, sample[:0]
        for _ in range(min(_MOST_REFITS, len(sample) // 2 + 1)):
            try:
                manifold = manifold.fit(rest)
                break
            except InvalidPointError as error:
                rest = np.delete(rest, error.index, axis=0)
        return manifold, np.delete(sample, list(manifold.problems(sample)), axis=0)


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
