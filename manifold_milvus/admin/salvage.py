"""Opening a collection whose spec is lost, with a manifold that the user names."""

import math
from itertools import chain, islice

from manifold_milvus.adapters import fit_adapter
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice
from manifold_milvus.records.ids import is_reserved
from manifold_milvus.search.certified import ShortlistHistory
from manifold_milvus.store import catalog, codec
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.connection import Connection
from manifold_milvus.store.indexes import INDEX_TYPES, Index
from manifold_milvus.store.layout import Layout, stored_width
from manifold_milvus.store.spec import Spec
from manifold_milvus.store.table import Table


def open_despite_damage(connection: Connection, name: str, choice: ManifoldChoice) -> Collection:
    """A view whose points, ids and metadata are right. Its vectors mean nothing."""
    description = connection.call("describe_collection", name)
    fields, table = catalog.require_fields(description, name), Table(connection, name)
    ids = (id_ for id_ in chain.from_iterable(table.id_pages()) if not is_reserved(id_))
    rows = table.fetch(list(islice(ids, 1)), fields.points, codec.LONGEST_TEXT)
    if not rows:
        raise InvalidInputError(f"{name!r} has no rows to save; drop it and create it again")
    manifold = _sized(choice, codec.count_doubles(fields.point_texts(rows)[0]))
    index_type = catalog.index_type(connection, name, fields)
    index = Index.of(index_type if index_type in INDEX_TYPES else "FLAT")
    spec = Spec.plan(fit_adapter(manifold), fields.id_type, index, connection)
    layout = Layout(spec, fields, spec_parts=0)
    return Collection(
        connection, name, layout, description["properties"], index_type, True, ShortlistHistory()
    )


def _sized(choice: ManifoldChoice, width: int) -> Manifold:
    """The manifold whose points take ``width`` doubles: a vector, a triangle or a square."""
    free = {axis for axis in choice.axes if isinstance(axis, str)} - choice.fields.keys()
    for size in (
        (width, math.isqrt(2 * width), math.isqrt(width), width // 2) if len(free) < 2 else ()
    ):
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
