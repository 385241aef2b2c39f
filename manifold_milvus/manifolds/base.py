"""The one root class of manifolds, built-in or not."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BeforeValidator, PlainSerializer

from manifold_milvus import deadlines
from manifold_milvus.arrays import Array, FrozenModel, blocks
from manifold_milvus.errors import InvalidInputError, InvalidPointError, SpecError
from manifold_milvus.manifolds.claims import claim, has_maps_of_one_form, withdraw_claims
from manifold_milvus.manifolds.descent import descend_to_mean
from manifold_milvus.manifolds.validation import as_stack, check_finite, input_rounding

# Stored data names a kind, never a module, so opening a collection imports nothing.
_KINDS: dict[str, type["Manifold"]] = {}
_DTYPES = (np.float64, np.complex128, float, complex)


def _is_redefinition(new: type, old: type) -> bool:
    """A notebook's cell may run twice, and a script may also be imported."""
    modules = {new.__module__, old.__module__} - {"__main__", "__mp_main__"}
    is_built_in = old.__module__.startswith("manifold_milvus.")
    is_same_place = new.__module__ == old.__module__ or (len(modules) < 2 and not is_built_in)
    return new.__name__ == old.__name__ and is_same_place


class Manifold(FrozenModel):
    """A space of points. Subclass it, set ``kind``, and declare its parameters as fields.

    A subclass gives ``point_shape`` (or ``axes``), ``dim``, ``origin``, ``log``, ``exp`` and
    ``distance``. All else is optional, and makes search faster or input safer. One that changes
    ``distance`` or ``log`` loses its parent's bounds, and may state its own.

    A *stack* of points has the shape (n_points, *point_shape). Wherever points are passed, one that
    is not on the manifold raises ``InvalidPointError``, whose ``index`` is the first bad row. A
    parameter that is out of range raises ``InvalidInputError``.
    """

    kind: ClassVar[str]
    dtype: ClassVar[type] = np.float64
    # For each axis of a point: the field that gives its length, or the length itself.
    axes: ClassVar[tuple[str | int, ...]]
    # The nearest class whose maps all take its canonical points.
    _canonical_class: ClassVar[type["Manifold"]]

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        if "kind" in cls.__dict__:
            holder = _KINDS.get(cls.kind, cls)
            if not _is_redefinition(cls, holder):
                raise InvalidInputError(
                    f"the kind {cls.kind!r} is {holder.__name__}'s, in {holder.__module__}; "
                    "pick another"
                )
            _KINDS[cls.kind] = cls
        if not isinstance(cls.dtype, property) and cls.dtype not in _DTYPES:
            raise InvalidInputError(
                f"{cls.__name__}.dtype must be float64 or complex128, not {cls.dtype}"
            )
        if has_maps_of_one_form(cls) or not hasattr(cls, "_canonical_class"):
            cls._canonical_class = cls
        elif "canonical" in vars(cls):
            raise InvalidInputError(
                f"{cls.__name__} has a canonical form, so mark its maps with @on_canonical"
            )
        withdraw_claims(cls, Manifold)

    # The space

    @property
    def point_shape(self) -> tuple[int, ...]:
        """The shape of one point."""
        return tuple([getattr(self, axis) if isinstance(axis, str) else axis for axis in self.axes])

    @property
    @abstractmethod
    def dim(self) -> int:
        """The length of a tangent vector."""

    @abstractmethod
    def origin(self) -> Array:
        """The pole of a collection that is created without a sample."""

    @abstractmethod
    def log(self, base: Any, x: Any) -> Array:
        """Tangent vectors from one ``base`` to the points ``x``, in orthonormal coordinates.

        Points of shape (..., *point_shape) give vectors of shape (..., dim).
        """

    @abstractmethod
    def exp(self, base: Any, coords: Any) -> Array:
        """The points reached from one ``base`` along tangent vectors of shape (..., dim)."""

    @abstractmethod
    def distance(self, x: Any, y: Any) -> Array:
        """Distances between points of shape (..., *point_shape), broadcast over leading axes."""

    @property
    @claim
    def is_geodesic(self) -> bool:
        """Whether ``exp`` traces the paths that ``distance`` measures, unlike for a chord."""
        return True

    # Bounds, which let a search prove its answer from a few distances

    @claim
    def search_radius(self, distance: Array, query_norm: Array) -> Array:
        """For each query q, the largest ‖log x − log q‖ of any x within ``distance`` of it.

        ``query_norm`` is ‖log q‖. The default, infinity, claims nothing, so every row is compared.
        """
        return np.full(np.shape(distance), np.inf)

    @claim
    def search_radius_at(self, pole: Array, distance: Array, query_norm: Array) -> Array:
        """``search_radius``, for a space in which it depends on the canonical ``pole``."""
        return self.search_radius(distance, query_norm)

    @claim
    def vector_names(self) -> tuple[str, ...]:
        """The vectors that can index this space, best default first: "log", or ``embed``'s name."""
        return ("log",)

    @claim
    def embed(self, x: Array) -> Array:
        """Vectors that need no pole, for a stack of canonical points. By default, the points."""
        return np.ascontiguousarray(x).reshape(len(x), -1).view(float)

    @claim
    def embedding_radius(self, distance: Array) -> Array:
        """As ``search_radius``, for ‖embed(x) − embed(q)‖."""
        return np.full(np.shape(distance), np.inf)

    @claim
    def gram_factor(self, x: Array) -> Array | None:
        """F, of shape (count, n, k), if ``embed`` is the triangle of FFᵀ and may be shortened."""
        return None

    @claim
    def stretch(self, vector: str) -> float:
        """A number s for which that vector's radius never exceeds s times the distance."""
        return np.inf

    @claim
    def rounding(self, base: Array) -> float:
        """An allowance for float64 error in ``log`` and ``distance`` near a canonical ``base``."""
        return 1e-11

    @claim
    def proved_floors(
        self, x: Array, x_rows: Array, y: Array, y_rows: Array, distances: Array
    ) -> Array:
        """Lower bounds on the true distances, for a solver that may have missed a shorter path."""
        return distances

    @claim
    def usual_candidates(self, limit: int) -> int | None:
        """A default shortlist, for a space in which nothing can be proved."""
        return None

    # Canonical points, on which search works

    def canonical(self, points: Array) -> Array:
        """Valid points in the form that the maps work on."""
        return points

    def from_canonical(self, points: Array) -> Array:
        """Points in the user's form that have these canonical forms."""
        return points

    def canonical_log(self, base: Array, x: Array) -> Array:
        return self._map("log")(self, base, x)

    def canonical_exp(self, base: Array, coords: Array) -> Array:
        return self._map("exp")(self, base, coords)

    @claim
    def pair_distances(self, x: Array, x_rows: Array, y: Array, y_rows: Array) -> Array:
        """``distance(x[x_rows], y[y_rows])`` of canonical points, in bounded memory."""
        return in_blocks(partial(self._map("distance"), self), x, x_rows, y, y_rows)

    @claim
    def canonical_mean(self, points: Array, weights: Array, tolerance: float, steps: int) -> Array:
        """The point with the least weighted sum of squared distances. The weights sum to 1."""
        start = points[weights.argmax()]
        maps = self.canonical_log, self.canonical_exp
        return descend_to_mean(*maps, start, points, weights, tolerance, steps)

    @claim
    def recentred(self, points: Array, mean: Array) -> Array:
        """Canonical points, moved as their ``mean`` moves to the origin, in the user's form."""
        return self.from_canonical(translated(self, points, mean))

    @claim
    def facing(self, base: Array, x: Array) -> Array:
        """Canonical points, each in that of its equivalent forms which is closest to ``base``."""
        return x

    def _map(self, name: str) -> Callable[..., Array]:
        """``distance``, ``log`` or ``exp``, without checks that canonical points can skip."""
        method: Callable[..., Array] = getattr(type(self), name)
        takes_canonical = self._canonical_class is type(self)
        return getattr(method, "unchecked", method) if takes_canonical else method

    # Input and storage

    def check(self, points: Array, rounding: float) -> None:
        """Raise ``InvalidPointError`` for a finite point that is off the manifold.

        ``rounding`` is the machine epsilon of the type in which the points arrived.
        """

    def check_finite(self, points: Array) -> None:
        check_finite(points)

    def fit(self, sample: ArrayLike) -> Self:
        """This manifold, or a copy that is adapted to what a stack shows about the data."""
        return self

    def stack(self, points: Any) -> Array:
        """One point or many as an array of shape (count, *point_shape), unchecked."""
        return as_stack(points, self.point_shape, self.dtype)

    def present(self, points: Array) -> Any:
        """One point or a stack in the form in which users give them."""
        return points

    def pack(self, points: Array) -> Array:
        """One row of float64 for each valid point: what is stored."""
        flat = np.ascontiguousarray(points).reshape(len(points), np.prod(self.point_shape))
        return flat.view(float)

    def unpack(self, rows: Array) -> Array:
        return rows.view(self.dtype).reshape(len(rows), *self.point_shape)

    def validate(self, points: Any) -> Array:  # type: ignore[override]
        """One point or many as a stack of doubles, or an error that names the first bad row."""
        stack = self.stack(points)
        rounding = input_rounding(stack)
        stack = np.ascontiguousarray(stack, self.dtype)
        for block in blocks(len(stack), stack[:1].size):
            if error := self._first_error(stack[block], rounding):
                raise InvalidPointError(block.start + error.index, error.problem)
        return stack

    def problems(self, points: Array) -> dict[int, str]:
        """Every bad row of a stack, with what is wrong."""
        found: dict[int, str] = {}
        start, step = 0, len(points)
        while start < len(points):
            try:
                self.validate(points[start : start + step])
                start, step = start + step, 2 * step
            except InvalidPointError as error:
                found[start + error.index] = error.problem
                # Short steps after a failure keep a file full of bad rows linear in time.
                start, step = start + error.index + 1, 1
        return found

    def prepare(self, points: Any) -> Array:
        """``canonical`` after ``validate``."""
        return self.canonical(self.validate(points))

    @claim
    def prepare_queries(self, points: Any) -> Array:
        """As ``prepare``, for a space whose queries may be more than its points."""
        return self.prepare(points)

    @claim
    def query_gap(self, queries: Array) -> float:
        """The squared distance that such queries' embeddings keep even from a perfect match."""
        return 0.0

    def _first_error(self, points: Array, rounding: float) -> InvalidPointError | None:
        try:
            if len(points):
                self.check_finite(points)
                self.check(points, rounding)
        except InvalidPointError as error:
            # An earlier row may fail a later check.
            return self._first_error(points[: error.index], rounding) or error
        return None

    def to_spec(self) -> dict[str, Any]:
        """A description in JSON types, from which ``from_spec`` rebuilds this manifold."""
        if "kind" not in type(self).__dict__:
            raise InvalidInputError(f'{type(self).__name__} needs its own name: add kind = "..."')
        return {"kind": self.kind, **self.model_dump(mode="json")}

    @staticmethod
    def from_spec(spec: dict[str, Any]) -> "Manifold":
        fields = dict(spec)
        return manifold_class(fields.pop("kind", ""))(**fields)


# A field of another model that holds a manifold of any kind, and is stored as its spec.
ManifoldField = Annotated[
    Manifold,
    BeforeValidator(lambda given: Manifold.from_spec(given) if isinstance(given, dict) else given),
    PlainSerializer(lambda manifold: manifold.to_spec()),
]


def manifold_class(kind: str) -> type[Manifold]:
    if kind not in _KINDS:
        raise SpecError(
            f"the manifold {kind!r} is unknown here: import the module that defines it first. "
            f"Known: {', '.join(sorted(_KINDS))}"
        )
    return _KINDS[kind]


def translated(manifold: Manifold, points: Array, mean: Array) -> Array:
    """Canonical points, reflected halfway from ``mean`` to the origin, and then at the origin."""
    log, exp = manifold.canonical_log, manifold.canonical_exp
    origin = manifold.prepare(manifold.origin())[0]
    halfway = exp(origin, log(origin, mean[None]) / 2)[0]
    for centre in (halfway, origin):
        points = exp(centre, -log(centre, points))
    return points


def in_blocks(
    distance: Callable[[Array, Array], Array], x: Array, x_rows: Array, y: Array, y_rows: Array
) -> Array:
    distances = np.empty(len(x_rows))
    # Blocks that stay in the cache are several times as fast as larger ones.
    for block in blocks(len(distances), 32 * y[:1].size):
        deadlines.check()
        distances[block] = distance(x[x_rows[block]], y[y_rows[block]])
    return distances
