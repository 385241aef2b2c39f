"""A manifold whose sizes are still to come from the data."""

from dataclasses import dataclass, field
from typing import Any

from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds.base import Manifold, manifold_class


@dataclass(frozen=True)
class ManifoldChoice:
    """A kind and some of its fields, such as ``ManifoldChoice("spd", {"shrinkage": 0.1})``."""

    kind: str
    fields: dict[str, Any] = field(default_factory=dict)

    @property
    def axes(self) -> tuple[str | int, ...]:
        """Of a built-in manifold, the fields that give its shape; of any other, the shape."""
        family = manifold_class(self.kind)
        return getattr(family, "axes", None) or family(**self.fields).point_shape

    def with_shape(self, shape: tuple[int, ...]) -> "ManifoldChoice":
        lengths = zip(self.axes, shape, strict=False)
        sizes = {axis: size for axis, size in lengths if isinstance(axis, str)}
        return ManifoldChoice(self.kind, sizes | self.fields)

    def sized(self, shape: tuple[int, ...]) -> Manifold:
        return manifold_class(self.kind)(**self.with_shape(shape).fields)

    def over(self, current: Manifold) -> "ManifoldChoice":
        """With the fields that are not named as ``current`` has them, if it is of this kind."""
        if self.kind != current.kind:
            return self
        kept = as_choice(current).fields
        if any(kept.get(name) != value for name, value in self.fields.items()):
            kept.pop("shared_range", None)  # it was fitted under the former options
        return ManifoldChoice(self.kind, kept | self.fields)

    def describes(self, manifold: Manifold) -> bool:
        given = self.fields.items()
        return manifold.kind == self.kind and all(getattr(manifold, k, None) == v for k, v in given)


def as_choice(manifold: Manifold | ManifoldChoice | str) -> ManifoldChoice:
    if isinstance(manifold, Manifold):
        return ManifoldChoice(manifold.kind, {k: v for k, v in manifold if v is not None})
    if not isinstance(manifold, str | ManifoldChoice):
        raise InvalidInputError(
            f'manifold is a Manifold or a kind such as "spd", not {manifold!r:.60}'
        )
    return ManifoldChoice(manifold.lower()) if isinstance(manifold, str) else manifold
