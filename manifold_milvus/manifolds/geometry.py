"""The mathematics that search needs from a space, on points that are known to be valid."""

from abc import ABC, abstractmethod

import numpy as np

from manifold_milvus.arrays import Array, blocks
from manifold_milvus.kernels.symmetric import adjoint, to_triangle


class Geometry(ABC):
    """Maps and distances of one metric. The first five members are all that a space must have."""

    @property
    @abstractmethod
    def dim(self) -> int:
        """The length of a tangent vector."""

    @abstractmethod
    def origin(self) -> Array:
        """The pole of a collection that is created without a sample."""

    @abstractmethod
    def log(self, base: Array, x: Array) -> Array:
        """Tangent vectors from one ``base`` to a stack ``x``, in orthonormal coordinates."""

    @abstractmethod
    def exp(self, base: Array, coords: Array) -> Array:
        """The points reached from one ``base`` along a stack of tangent vectors."""

    @abstractmethod
    def distance(self, x: Array, y: Array) -> Array:
        """Geodesic distances, broadcast over leading axes."""

    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        """The largest ‖log x − log q‖ of any x within ``distance`` of a query q.

        ``query_norm`` is ‖log q‖. The default claims nothing, so every row is compared.
        """
        return np.full(np.shape(distance), np.inf)

    def vector_names(self) -> tuple[str, ...]:
        """The vectors that can index this space, best default first: "log", or ``embed``'s name."""
        return ("log",)

    def embed(self, x: Array) -> Array:
        """Vectors for a stack of points that need no pole. By default, the points themselves."""
        return np.ascontiguousarray(x).reshape(len(x), -1).view(float)

    def embedding_radius(self, distance: Array) -> Array:
        """The largest ‖embed(x) − embed(q)‖ of any x within ``distance`` of q."""
        return np.full(np.shape(distance), np.inf)

    def rounding(self, base: Array) -> float:
        """An allowance for float64 error in ``log`` and ``distance`` near ``base``."""
        return 1e-11

    def pair_distances(self, x: Array, x_rows: Array, y: Array, y_rows: Array) -> Array:
        """``distance(x[x_rows], y[y_rows])`` in bounded memory."""
        distances = np.empty(len(x_rows))
        for block in blocks(len(distances), x[:1].size):
            distances[block] = self.distance(x[x_rows[block]], y[y_rows[block]])
        return distances

    def proved_floors(
        self, x: Array, x_rows: Array, y: Array, y_rows: Array, distances: Array
    ) -> Array:
        """Lower bounds on the true distances, for a solver that may have missed a shorter path."""
        return distances


class GramGeometry(Geometry):
    """A geometry whose embedding is the triangle of FFᵀ, for a tall factor F.

    An adapter can project that embedding from the factor, without forming the square matrix.
    """

    @abstractmethod
    def factor(self, x: Array) -> Array:
        """F for each point, shape (count, n, k)."""

    def embed(self, x: Array) -> Array:
        factor = self.factor(x)
        return to_triangle(factor @ adjoint(factor))


def curved_search_radius(
    distance: Array, query_norm: Array, curvature: float, injectivity_radius: float
) -> Array:
    """The log map's search radius where sectional curvature is at most ``curvature`` > 0.

    A path of length d from the query stays within r + d of the pole. Inside the injectivity
    radius the log map stretches it by at most s / sin s, with s = √curvature·(r + d) (Rauch).
    Elsewhere the triangle inequality through the pole gives 2r + d.
    """
    reach = np.asarray(query_norm + distance, float)
    inside = reach < injectivity_radius
    stretch = 1 / np.sinc(np.where(inside, reach, 0) * curvature**0.5 / np.pi)
    return np.asarray(np.minimum(np.where(inside, distance * stretch, np.inf), reach + query_norm))
