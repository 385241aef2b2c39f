"""What a manifold is: a geometry, the rules for its input, and its own stored description."""

from abc import abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.arrays import Array, FrozenModel, blocks, one_line_errors
from manifold_milvus.errors import InvalidInputError, InvalidPointError, SpecError
from manifold_milvus.manifolds.geometry import Geometry
from manifold_milvus.manifolds.validation import as_stack, check_finite, input_rounding

# Stored data names a kind, never a module, so opening a collection imports nothing.
_KINDS: dict[str, type["Manifold"]] = {}


class Manifold(FrozenModel, Geometry):
    """A space of points. Subclass it, set ``kind``, and declare its parameters as fields."""

    kind: ClassVar[str]
    dtype: ClassVar[type] = np.float64

    if not TYPE_CHECKING:  # checkers keep the signature that the fields give

        def __init__(self, /, **fields: Any) -> None:
            with one_line_errors():
                super().__init__(**fields)

        def __setattr__(self, name: str, value: Any) -> None:
            with one_line_errors():
                super().__setattr__(name, value)

        __init__.__pydantic_base_init__ = True

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        if "kind" in cls.__dict__:
            holder = _KINDS.get(cls.kind, cls)
            # The same name may come again: a notebook cell that is run twice.
            if holder.__name__ != cls.__name__:
                raise InvalidInputError(
                    f"the kind {cls.kind!r} is {holder.__name__}'s; pick another"
                )
            _KINDS[cls.kind] = cls

    @property
    @abstractmethod
    def point_shape(self) -> tuple[int, ...]:
        """The shape of one point."""

    @property
    def geometry(self) -> Geometry:
        """The mathematics on canonical points."""
        return self

    def check(self, points: Array, rounding: float) -> None:
        """Raise ``InvalidPointError`` for a finite point that is off the manifold.

        ``rounding`` is the machine epsilon of the type in which the points arrived.
        """

    def canonical(self, points: Array) -> Array:
        """Valid points in the form that ``geometry`` works on."""
        return points

    def from_canonical(self, points: Array) -> Array:
        """Points in the user's form that have these canonical forms."""
        return points

    def pack(self, points: Array) -> Array:
        """One row of float64 for each valid point: what is stored."""
        return (
            np.ascontiguousarray(points).reshape(len(points), np.prod(self.point_shape)).view(float)
        )

    def unpack(self, rows: Array) -> Array:
        return rows.view(self.dtype).reshape(len(rows), *self.point_shape)

    def require_usable(self) -> None:
        """Raise if search would not compute what this class says."""
        if self.dtype not in (np.float64, np.complex128, float, complex):
            raise InvalidInputError(
                f"{type(self).__name__}.dtype must be float64 or complex128, not {self.dtype}"
            )

    def fit(self, sample: ArrayLike) -> Self:
        """This manifold, adapted to what a sample shows about the data."""
        return self

    def validate(self, points: ArrayLike) -> Array:  # type: ignore[override]
        """One point or many as a stack of doubles, or an error that names the first bad row."""
        stack = as_stack(points, self.point_shape, self.dtype)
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

    def prepare(self, points: ArrayLike) -> Array:
        """``canonical`` after ``validate``."""
        return self.canonical(self.validate(points))

    def _first_error(self, points: Array, rounding: float) -> InvalidPointError | None:
        try:
            if len(points):
                check_finite(points)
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
        return manifold_class(fields.pop("kind"))(**fields)


def manifold_class(kind: str) -> type[Manifold]:
    if kind not in _KINDS:
        raise SpecError(
            f"the manifold {kind!r} is unknown here: import the module that defines it first. "
            f"Known: {', '.join(sorted(_KINDS))}"
        )
    return _KINDS[kind]
