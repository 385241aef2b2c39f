"""Columns to and from Milvus's messages, without a Python object for each row or number."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from pymilvus import DataType
from pymilvus.client.entity_helper import extract_struct_array_from_column_data
from pymilvus.grpc_gen import common_pb2

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError, StaleError
from manifold_milvus.filters.nulls import NULL_PATHS
from manifold_milvus.schema import METADATA, Columns, Description, Field, objects

# The member of a message that holds each type's values.
_MEMBERS = {
    "BOOL": "bool_data",
    "INT8": "int_data",
    "INT16": "int_data",
    "INT32": "int_data",
    "INT64": "long_data",
    "FLOAT": "float_data",
    "DOUBLE": "double_data",
    "VARCHAR": "string_data",
    "TEXT": "string_data",
    "TIMESTAMPTZ": "string_data",
    "GEOMETRY": "geometry_wkt_data",
}
to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def write_columns(collection: Description, columns: Columns, target: Any) -> None:
    """Add a message for each column to ``target``, a request's ``fields_data``."""
    for name, field in collection.by_name.items():
        if name not in columns:
            continue
        data = target.add(field_name=name, type=DataType[field.type], is_dynamic=name == METADATA)
        if field.type == "FLOAT_VECTOR":
            _write_vectors(columns[name], data.vectors)
        else:
            _write_scalars(field, columns[name].tolist(), data)


def _write_vectors(vectors: Array, target: Any) -> None:
    target.dim = vectors.shape[1]
    # Packed floats are encoded as a blob of their bytes would be.
    blob = common_pb2.Blob(value=vectors.astype("<f4", copy=False).tobytes())
    target.float_vector.MergeFromString(blob.SerializeToString())


def _write_scalars(field: Field, values: list[Any], target: Any) -> None:
    if field.nullable or field.default is not None:
        target.valid_data.extend(value is not None for value in values)
        values = [value for value in values if value is not None]

    if field.type == "JSON":
        texts = (b"{}" if value == {} else to_json(value).encode() for value in values)
        target.scalars.json_data.data.extend(texts)
    elif field.element:
        lists = target.scalars.array_data
        for value in values:
            getattr(lists.data.add(), _MEMBERS[field.element]).data.extend(value)
    elif field.type in _MEMBERS:
        getattr(target.scalars, _MEMBERS[field.type]).data.extend(values)
    else:
        raise InvalidInputError(f"the field {field.name!r} is a {field.type}, which is not written")


def read_columns(collection: Description, names: Sequence[str], messages: Any) -> Columns:
    by_name = {message.field_name: message for message in messages}
    if not by_name.keys() >= set(names):
        raise StaleError("the collection was replaced during the call; try again")
    return {name: _read_column(collection.by_name[name], by_name[name]) for name in names}


def read_keys(key: Field, ids: Any) -> Array:
    return key.column(ids.int_id.data[:] if key.type == "INT64" else ids.str_id.data[:])


def _read_column(field: Field, message: Any) -> Array:
    if field.type == "FLOAT_VECTOR":
        packed = common_pb2.Blob.FromString(message.vectors.float_vector.SerializeToString())
        return field.column(np.frombuffer(packed.value, "<f4"))
    if field.type == "FLOAT16_VECTOR":
        return field.column(np.frombuffer(message.vectors.float16_vector, "<f2"))
    if field.type == "BFLOAT16_VECTOR":  # the upper half of a float32
        halves = np.frombuffer(message.vectors.bfloat16_vector, "<u2")
        return field.column((halves.astype("<u4") << 16).view("<f4"))

    if message.HasField("struct_arrays"):
        return objects(_structs(message.struct_arrays))

    values = _scalars(message.scalars)
    if field.type == "JSON":
        values = json.loads(b"[" + b",".join([text or b"null" for text in values]) + b"]")
    elif field.element:
        values = list(map(_scalars, values))
    if valid := list(message.valid_data or getattr(message.scalars, "valid_data", ())):
        values = _with_nulls(values, valid)
    if field.name == METADATA:
        values = [row or {} for row in values]
        for row in values:
            row.pop(NULL_PATHS, None)
    return field.column(values)


def _scalars(message: Any) -> list[Any]:
    member = message.WhichOneof("data")
    return list(getattr(message, member).data[:]) if member else []


def _structs(message: Any) -> list[Any]:
    """A list of dicts for each row, from a column of lists for each member."""
    first = message.fields[0]
    count = len(first.scalars.array_data.data) or len(first.vectors.vector_array.data)
    rows = range(len(first.valid_data) or count)
    return [extract_struct_array_from_column_data(message, row) for row in rows]


def _with_nulls(values: list[Any], valid: list[bool]) -> list[Any]:
    """Some servers leave nulls out of the values, and others put a placeholder there."""
    if len(values) < len(valid):
        rest = iter(values)
        return [next(rest) if present else None for present in valid]
    return [value if present else None for value, present in zip(values, valid, strict=True)]


def query_vectors(field: Field, vectors: Array) -> bytes:
    """In the field's own type, which is all that most servers take."""
    kind, vectors = "FloatVector", vectors.astype("<f4", copy=False)
    if field.type == "FLOAT16_VECTOR":
        kind, vectors = "Float16Vector", vectors.clip(-65504, 65504).astype("<f2")
    elif field.type == "BFLOAT16_VECTOR":
        rounded = (vectors.view("<u4") + 0x8000) >> 16
        kind, vectors = "BFloat16Vector", rounded.astype("<u2")
    group = common_pb2.PlaceholderGroup()
    group.placeholders.add(tag="$0", type=kind, values=map(np.ndarray.tobytes, vectors))
    return bytes(group.SerializeToString())
