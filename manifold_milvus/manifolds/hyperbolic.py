"""Hyperbolic space."""

import numpy as np
from pydantic import PositiveInt

from manifold_milvus.arrays import Array, norms
from manifold_milvus.kernels.dispatch import call, compiled
from manifold_milvus.manifolds.base import Manifold
from manifold_milvus.manifolds.canonical import on_canonical
from manifold_milvus.manifolds.sphere import with_lengths
from manifold_milvus.manifolds.validation import refuse


def depth(x: Array) -> Array:
    """1 − ‖x‖², to full precision however close x is to the edge."""
    rows = np.asarray(x, float).reshape(-1, x.shape[-1])
    return np.asarray(call(compiled("small").depths, rows)).reshape(x.shape[:-1])


def _distances(x: Array, y: Array) -> Array:
    return np.asarray(2 * np.arcsinh(norms(x - y) / np.sqrt(depth(x) * depth(y))))


class Hyperbolic(Manifold):
    """Vectors of length ``n`` in the Poincaré ball, with curvature −1.

    d(x, y) = 2·asinh(‖x − y‖ / √((1 − ‖x‖²)(1 − ‖y‖²))).
    """

    kind = "hyperbolic"
    axes = ("n",)
    n: PositiveInt

    @property
    def dim(self) -> int:
        return self.n

    def origin(self) -> Array:
        return np.zeros(self.n)

    @on_canonical
    def log(self, base: Array, x: Array) -> Array:
        # The direction of the Möbius sum (−base) ⊕ x, written so that nothing cancels.
        step = x - base
        directions = depth(base) * step - np.sum(step**2, axis=-1, keepdims=True) * base
        return with_lengths(directions, _distances(base, x))

    @on_canonical
    def exp(self, base: Array, coords: Array) -> Array:
        step = with_lengths(coords, np.tanh(norms(coords) / 2))
        total = base + step
        squared = np.sum(total**2, axis=-1, keepdims=True)
        depths = depth(base) * depth(step)[:, None]
        moved = (depth(base) * total + squared * base) / (depths + squared)
        # Rounding can carry a point over the edge.
        edge = 1 - 4 * np.finfo(float).eps
        return np.asarray(moved * (edge / np.maximum(norms(moved), edge))[:, None])

    @on_canonical
    def distance(self, x: Array, y: Array) -> Array:
        return _distances(x, y)

    def vector_names(self) -> tuple[str, ...]:
        return ("inner", "log", "bands")

    def stretch(self, vector: str) -> float:
        return 1.0 if vector == "log" else np.inf

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        return distance

    def rounding(self, base: Array) -> float:
        return 1e-11 + 16 * float(np.finfo(float).eps / depth(base))

    def check(self, points: Array, rounding: float) -> None:
        radii = norms(points)
        refuse(
            (radii >= 1) | (depth(points) <= 0),
            lambda row: (
                f"has norm {radii[row]:.17g}, outside the open unit ball; "
                "convert hyperboloid coordinates with x[1:] / (1 + x[0])"
            ),
        )
