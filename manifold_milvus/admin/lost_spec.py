"""Opening a collection whose spec is lost, with a manifold that the user names."""

import math

from manifold_milvus.adapters import fit_adapter
from manifold_milvus.engine import Engine, Scope
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice
from manifold_milvus.schema import Description
from manifold_milvus.store import codec, creation, format1
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.layout import stored_width
from manifold_milvus.store.spec import Spec


def stand_in_spec(engine: Engine, choice: ManifoldChoice, found: Description) -> Spec:
    """A spec under which points, ids and metadata read right. Its vectors mean nothing."""
    fields = creation.require_fields(found)
    users_rows = Scope(found).where(format1.NOT_THE_SPEC)
    rows = engine.load_and_scan(users_rows, fields.points, limit=1)
    if not (texts := fields.point_texts(rows)):
        raise InvalidInputError(f"{found.name!r} has no rows to save; drop it and create it again")
    manifold = _sized(choice, codec.count_doubles(texts[0]))
    return Spec.plan(fit_adapter(manifold), fields.id_type, Index.of("FLAT"), engine.capabilities)


def _sized(choice: ManifoldChoice, width: int) -> Manifold:
    """The manifold whose points take ``width`` doubles: a vector, a triangle or a square."""
    free = {axis for axis in choice.axes if isinstance(axis, str)} - choice.fields.keys()
    vector, triangle, square = width, math.isqrt(2 * width), math.isqrt(width)
    two_columns = width // 2
    # Two free sizes cannot be told from their product.
    guesses = [vector, triangle, square, two_columns] if len(free) < 2 else []
    for size in guesses:
        try:
            manifold = choice.sized((size, size))
            if stored_width(manifold) == width:
                return manifold
        except InvalidInputError:
            continue
    raise InvalidInputError(
        f"each stored point has {width} numbers, which does not settle the sizes of a "
        f"{choice.kind}; give the right --manifold and --shape"
    )
