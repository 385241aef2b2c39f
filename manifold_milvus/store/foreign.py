"""Reading the vectors of an ordinary Milvus collection."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pymilvus import DataType

from manifold_milvus.arrays import Array, Id, spans
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.records.ids import IdType, as_id_type
from manifold_milvus.records.metadata import LARGEST_METADATA_BYTES
from manifold_milvus.store import catalog
from manifold_milvus.store.connection import MESSAGE_BYTES, Connection
from manifold_milvus.store.layout import METADATA, Fields
from manifold_milvus.store.table import Table


def foreign_id_type(connection: Connection, name: str) -> IdType:
    fields = connection.call("describe_collection", catalog.locate(connection, name))["fields"]
    return as_id_type(next(field["type"] for field in fields if field.get("is_primary")))


def foreign_pages(
    connection: Connection, name: str, vector_field: str | None
) -> Iterator[tuple[Array, list[Id], list[dict[str, Any]]]]:
    """Vectors, primary keys, and all scalar and dynamic fields."""
    description = connection.call("describe_collection", catalog.locate(connection, name))
    if Fields.found_in(description):
        raise InvalidInputError(f"{name!r} is a manifold collection; copy it by export and import")
    fields = description["fields"]
    vectors = {f["name"]: f["params"]["dim"] for f in fields if f["type"] == DataType.FLOAT_VECTOR}
    chosen = vector_field or (next(iter(vectors)) if len(vectors) == 1 else None)
    if chosen is None or chosen not in vectors:
        raise InvalidInputError(
            f"{name!r} has the float vectors {list(vectors)}; pick one with --key"
        )
    key = next(field["name"] for field in fields if field.get("is_primary"))
    scalars = [f["name"] for f in fields if "VECTOR" not in f["type"].name and f["name"] != key]
    scalars += [METADATA] * description["enable_dynamic_field"]
    unbounded = 1 + sum(f["type"].name in ("JSON", "VARCHAR", "TEXT", "ARRAY") for f in fields)
    row_bytes = 4 * vectors[chosen] + LARGEST_METADATA_BYTES * unbounded

    connection.load(name)
    table = Table(connection, name, key)
    table.wait_for_writes()
    for ids in table.id_pages():
        for part in spans(len(ids), MESSAGE_BYTES // (4 * vectors[chosen] + 2048)):
            if rows := table.fetch(ids[part], [chosen, *scalars], row_bytes):
                points = np.array([row.pop(chosen) for row in rows], np.float32)
                keys = [row.pop(key) for row in rows]
                yield points, keys, [{k: _plain(value) for k, value in row.items()} for row in rows]


def _plain(value: Any) -> Any:
    """Array fields arrive as protobuf containers, and a missing float as NaN."""
    if isinstance(value, float | np.floating) and np.isnan(value):
        return None
    return list(value) if hasattr(value, "__len__") and not isinstance(value, str | dict) else value
