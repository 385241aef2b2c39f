"""Closed outlines under the elastic metric."""

from dataclasses import dataclass

import numpy as np
from pydantic import Field

from manifold_milvus.arrays import Array, blocks
from manifold_milvus.kernels.frames import Complement
from manifold_milvus.kernels.warping import elastic_cosines, rigid_overlaps, rolled
from manifold_milvus.manifolds import sphere
from manifold_milvus.manifolds.checked import CheckedManifold
from manifold_milvus.manifolds.geometry import Geometry
from manifold_milvus.manifolds.validation import refuse


def _as_complex(points: Array) -> Array:
    return np.ascontiguousarray(points).view(complex)


def _facing(x: Array, y: Array) -> Array:
    """Each y at the rotation and starting point that bring it closest to its x."""
    overlaps = rigid_overlaps(_as_complex(x), _as_complex(y))
    shifts = np.abs(overlaps).argmax(axis=-1)
    turns = np.exp(-1j * np.angle(overlaps[np.arange(len(y)), shifts]))
    moved = (rolled(_as_complex(y), shifts) * turns[:, None]).view(float)
    return np.where((x == y).all(axis=-1, keepdims=True), x, moved)


@dataclass(frozen=True)
class SquareRootVelocity(Geometry):
    """The geometry of Srivastava, Klassen, Joshi and Jermyn (2011), on flattened unit vectors.

    ``log`` and ``exp`` align rotation and starting point only; ``distance`` also warps.
    """

    n: int

    @property
    def dim(self) -> int:
        return 2 * self.n - 1

    def origin(self) -> Array:
        circle: Array = np.exp(2j * np.pi * np.arange(self.n) / self.n) / self.n**0.5
        return circle.view(float)

    def log(self, base: Array, x: Array) -> Array:
        return sphere.great_circle_log(base, Complement(base[:, None]), _facing(base, x))

    def exp(self, base: Array, coords: Array) -> Array:
        return sphere.great_circle_exp(base, Complement(base[:, None]), coords)

    def distance(self, x: Array, y: Array) -> Array:
        x, y = np.broadcast_arrays(x, y)
        first, second = x.reshape(-1, 2 * self.n), y.reshape(-1, 2 * self.n)
        distances = sphere.arcs(first, _facing(first, second))
        for block in blocks(len(first), self.n**2):
            a, b = _as_complex(first[block]), _as_complex(second[block])
            cosines = np.maximum(elastic_cosines(a, b), elastic_cosines(b, a))
            # The arc cosine is noise for close curves, where no warp on this grid helps anyway.
            warped = np.where(cosines < 1 - 1e-6, np.arccos(cosines.clip(max=1)), np.inf)
            distances[block] = np.minimum(distances[block], warped)
        return distances.reshape(x.shape[:-1])

    def vector_names(self) -> tuple[str, ...]:
        return ("spectrum",)

    def embed(self, x: Array) -> Array:
        return np.asarray(np.abs(np.fft.fft(_as_complex(x), norm="ortho")))

    def proved_floors(
        self, x: Array, x_rows: Array, y: Array, y_rows: Array, distances: Array
    ) -> Array:
        return np.zeros_like(distances)


class Elastic(CheckedManifold):
    """Square-root velocities of closed outlines, shape (n_points, 2), from ``elastic_shape``.

    The distance is the arc between two of them at the best rotation, starting point and warp that
    a search finds. That is an upper bound on the elastic distance, so it is never certified.
    """

    kind = "elastic"
    axes = ("n_points", 2)
    n_points: int = Field(ge=4, le=1024)

    @property
    def geometry(self) -> Geometry:
        return SquareRootVelocity(self.n_points)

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
        return self.unpack(points)
