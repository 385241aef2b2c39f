"""Closed outlines under the elastic metric."""

import numpy as np
from pydantic import Field

from manifold_milvus.arrays import Array, draw, norms
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.kernels.frames import Complement
from manifold_milvus.kernels.warping import elastic_matches, rigid_overlaps, rolled
from manifold_milvus.manifolds import sphere
from manifold_milvus.manifolds.base import Manifold
from manifold_milvus.manifolds.canonical import on_canonical
from manifold_milvus.manifolds.descent import descend_to_mean
from manifold_milvus.manifolds.kendall import SHAPES_ARE_NOT_RECENTRED
from manifold_milvus.manifolds.validation import refuse

_MOST_MEDOID_TRIALS = 128
_FEWEST_CANDIDATES = 100
# A warp is a step on a grid, so a mean cannot be placed more finely than this share of the spread.
_MEAN_TOLERANCE = 1e-3
_CLOSING_STEPS = 100


class Elastic(Manifold):
    """Square-root velocities of closed outlines, shape (n_points, 2), from ``elastic_shape``.

    The distance (Srivastava, Klassen, Joshi and Jermyn 2011) is the arc between two of them at the
    best rotation, starting point and warp that a search finds. That is an upper bound, so it is
    never certified. With ``reflections=True`` an outline equals its mirror image.

    ``log`` points along the warped match, so ``exp`` undoes it only as finely as ``n_points``, from
    4 to 1,024, resolves a warp.
    """

    kind = "elastic"
    axes = ("n_points", 2)
    n_points: int = Field(ge=4, le=1024)
    reflections: bool = False

    @property
    def dim(self) -> int:
        return 2 * self.n_points - 1

    @property
    def is_geodesic(self) -> bool:
        return False

    def origin(self) -> Array:
        angles = 2 * np.pi * np.arange(self.n_points) / self.n_points
        return np.asarray(np.column_stack([np.cos(angles), np.sin(angles)]) / self.n_points**0.5)

    @on_canonical
    def log(self, base: Array, x: Array) -> Array:
        bases = np.broadcast_to(base, x.shape)
        distances, matches = self._matched(bases, x)
        if (is_swapped := _comes_later(bases, x)).any():
            distances[is_swapped] = self._matched(x[is_swapped], bases[is_swapped])[0]
        outward = Complement.of(base[:, None]).coordinates(matches.T).T
        return sphere.with_lengths(outward, distances)

    @on_canonical
    def exp(self, base: Array, coords: Array) -> Array:
        return sphere.great_circle_exp(base, Complement.of(base[:, None]), coords)

    @on_canonical
    def distance(self, x: Array, y: Array) -> Array:
        is_swapped = _comes_later(x, y)[:, None]
        return self._matched(np.where(is_swapped, y, x), np.where(is_swapped, x, y))[0]

    def canonical_mean(self, points: Array, weights: Array, tolerance: float, steps: int) -> Array:
        """Descent along warped matches from the best member, through closed curves."""

        def exp(base: Array, coords: Array) -> Array:
            return _closed(self.canonical_exp(base, coords))

        trials = points[draw(len(points), _MOST_MEDOID_TRIALS)]
        everyone = np.arange(len(points))
        spreads = [
            weights
            @ self.pair_distances(trial[None], np.zeros_like(everyone), points, everyone) ** 2
            for trial in trials
        ]
        start = _closed(trials[[np.argmin(spreads)]])[0]
        tolerance = max(tolerance, _MEAN_TOLERANCE)
        return descend_to_mean(self.canonical_log, exp, start, points, weights, tolerance, steps)

    def recentred(self, points: Array, mean: Array) -> Array:
        raise InvalidInputError(SHAPES_ARE_NOT_RECENTRED)

    def facing(self, base: Array, x: Array) -> Array:
        return self._fitted(base, x)

    def vector_names(self) -> tuple[str, ...]:
        return ("spectrum",)

    def embed(self, x: Array) -> Array:
        """No rotation, starting point or reflection changes the sizes of Fourier coefficients."""
        return np.asarray(np.abs(np.fft.fft(_as_complex(x), norm="ortho")))

    def usual_candidates(self, limit: int) -> int:
        return max(_FEWEST_CANDIDATES, 5 * limit)

    def proved_floors(
        self, x: Array, x_rows: Array, y: Array, y_rows: Array, distances: Array
    ) -> Array:
        return np.zeros_like(distances)

    def check(self, points: Array, rounding: float) -> None:
        lengths = np.sum(points**2, axis=(-2, -1))
        refuse(
            np.abs(lengths - 1) > 1e-3,
            "is no square-root velocity of unit length; pass outlines through "
            "descriptors.elastic_shape first",
        )

    def canonical(self, points: Array) -> Array:
        return sphere.unit_vectors(self.pack(points))

    def from_canonical(self, points: Array) -> Array:
        return self.unpack(np.ascontiguousarray(points))

    def _poses(self, curves: Array) -> list[Array]:
        """As complex steps, and if it counts, their mirror image traced in the same sense."""
        steps = _as_complex(curves)
        return [steps, -steps[:, ::-1].conj()] if self.reflections else [steps]

    def _fitted(self, x: Array, y: Array) -> Array:
        """Each y at the rotation and starting point that bring it closest to its x."""
        poses, rows = np.stack(self._poses(y), axis=1), np.arange(len(y))
        overlaps = rigid_overlaps(_as_complex(x)[..., None, :], poses).reshape(len(y), -1)
        best = np.abs(overlaps).argmax(axis=-1)
        turns = np.exp(-1j * np.angle(overlaps[rows, best]))
        pose, shifts = np.divmod(best, self.n_points)
        moved = (rolled(poses[rows, pose], shifts) * turns[:, None]).view(float)
        return np.where((x == y).all(axis=-1, keepdims=True), x, moved)

    def _matched(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Distances of pairs, and each y as it lies along its x."""
        matches = self._fitted(x, y)
        distances = sphere.arcs(x, matches)
        for pose in self._poses(y):
            cosines, warped = elastic_matches(_as_complex(x), pose)
            # The arc cosine is noise for close curves, where no warp on this grid helps anyway.
            arcs = np.where(cosines < 1 - 1e-6, np.arccos(cosines.clip(max=1)), np.inf)
            matches = np.where((arcs < distances)[:, None], warped.view(float), matches)
            distances = np.minimum(distances, arcs)
        return distances, matches


def _comes_later(x: Array, y: Array) -> Array:
    """Where fits tie, a match depends on which curve is first, so each pair has a fixed order."""
    steps = x - y
    return np.asarray(steps[np.arange(len(steps)), (steps != 0).argmax(axis=1)] > 0)


def _as_complex(points: Array) -> Array:
    return np.ascontiguousarray(points).view(complex)


def _closed(curves: Array) -> Array:
    """The curves with their end gap taken from each step, in proportion to its length."""
    roots = _as_complex(curves)
    steps = roots * np.abs(roots)
    for _ in range(_CLOSING_STEPS):
        speeds = np.abs(steps)
        gaps, lengths = steps.sum(axis=1, keepdims=True), speeds.sum(axis=1, keepdims=True)
        steps = steps - gaps * speeds / lengths
        if np.abs(steps.sum(axis=1)).max() < 1e-14:
            break
    roots = np.sqrt(np.abs(steps)) * np.exp(1j * np.angle(steps))
    return np.asarray((roots / norms(roots)[:, None]).view(float))
