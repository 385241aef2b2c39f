"""Reading the vectors of an ordinary Milvus collection."""

from collections.abc import Iterator
from typing import Any

from manifold_milvus.arrays import Array, Id, spans
from manifold_milvus.engine import MESSAGE_BYTES, Engine, Scope
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.schema import METADATA
from manifold_milvus.search.ids import IdType, as_id_type
from manifold_milvus.search.metadata import is_reserved_key
from manifold_milvus.store import swap
from manifold_milvus.store.blueprint import Blueprint
from manifold_milvus.store.layout import Fields

Page = tuple[Array, list[Id], list[dict[str, Any]]]


class ForeignCollection:
    def __init__(self, engine: Engine, name: str, vector_field: str | None) -> None:
        self._engine, self._found = engine, swap.locate(engine, name)
        if Fields.found_in(self._found):
            raise InvalidInputError(
                f"{name!r} is a manifold collection; copy it by export and import"
            )
        vectors = [field.name for field in self._found.fields if field.type == "FLOAT_VECTOR"]
        chosen = vector_field or (vectors[0] if len(vectors) == 1 else None)
        if chosen is None or chosen not in vectors:
            raise InvalidInputError(
                f"{name!r} has the float vectors {vectors}; pick one with --key"
            )
        self._vector = self._found.by_name[chosen]
        self.id_type: IdType = as_id_type(self._found.key.type)
        self.blueprint = Blueprint.of(self._found).moved(engine.capabilities)
        for field in self.blueprint.fields:
            if is_reserved_key(field.name):
                raise InvalidInputError(f"{name!r} has a field {field.name!r}, which is reserved")

    def pages(self) -> Iterator[Page]:
        """Vectors, primary keys, and all scalar and dynamic fields."""
        engine, found, vector = self._engine, self._found, self._vector
        partitions = () if found.partition_key else tuple(engine.partitions(found.name))
        if not engine.is_loaded(found.name):
            engine.load(found.name)
        # Naming the partitions makes a server refuse, rather than pass over, one that is released.
        scope = Scope(found, partitions=partitions)
        ids = engine.using(None, "Strong").scan(scope)[found.key.name]
        scalars = [field.name for field in self.blueprint.fields]
        fields = [vector.name, *scalars, METADATA] if found.dynamic else [vector.name, *scalars]
        for part in spans(len(ids), MESSAGE_BYTES // (4 * vector.dim + 2048)):
            rows = engine.fetch(scope, ids[part], fields)
            keys = rows[found.key.name].tolist()
            metadata = rows[METADATA].tolist() if found.dynamic else [{} for _ in keys]
            for name in scalars:
                for row, value in zip(metadata, rows[name].tolist(), strict=True):
                    row[name] = value
            if keys:
                yield rows[vector.name], keys, metadata
