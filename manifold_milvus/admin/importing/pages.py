"""An ordinary collection as the source of an import."""

from collections.abc import Iterator
from dataclasses import replace

from manifold_milvus.arrays import spans
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.formats.chunks import Chunk
from manifold_milvus.search.ids import ID
from manifold_milvus.search.metadata import is_reserved_key
from manifold_milvus.store.blueprint import Blueprint
from manifold_milvus.store.catalog import Catalog
from manifold_milvus.store.collection import WHOLE_ROWS


class Pages:
    def __init__(self, catalog: Catalog, name: str, vector_field: str | None) -> None:
        catalog = catalog.afresh()
        catalog.vector_field = vector_field
        try:
            self.source = source = catalog.open(name).strongly()
        except InvalidInputError as error:
            error.add_note("To copy another field, name it with --key")
            raise
        if not source.is_attached:
            raise InvalidInputError(f"{name!r} is a manifold collection; use export and import")
        if vector_field not in (None, field := source.vector_index.field):
            raise InvalidInputError(f"{name!r} is attached by {field!r}; detach it first")
        self.blueprint = Blueprint.of(source.description).moved(catalog.engine.capabilities)
        if reserved := list(filter(is_reserved_key, self.blueprint.scalars)):
            raise InvalidInputError(f"{name!r} has a field {reserved[0]!r}, which is reserved")

    def __iter__(self) -> Iterator[Chunk]:
        source, layout, name = self.source, self.source.layout, f"the collection {self.source.name}"
        source.load()
        # Naming the partitions makes a server refuse, rather than pass over, one that is released.
        scope = source.scope(partitions=source.partitions)
        ids = source.ids(scope)
        for part in spans(len(ids), source.rows_per_page):
            # Not ``source.fetch``, which passes over a vector that is no point.
            rows = layout.keyed(source.engine.fetch(scope, ids[part], layout.names(WHOLE_ROWS)))
            metadata = layout.metadata(rows)
            for row in metadata:
                row.pop(source.description.key.name, None)
            vectors, keys = rows[source.vector_index.field], rows[ID].tolist()
            chunk = Chunk(vectors, keys, metadata, points_from=name, ids_from="its key")
            yield replace(chunk, source=name, start=part.start)
