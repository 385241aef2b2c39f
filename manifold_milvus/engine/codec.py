"""Columns and schemas to and from Milvus's published protobuf messages."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from pymilvus import DataType, FieldSchema
from pymilvus.grpc_gen import common_pb2, schema_pb2

from manifold_milvus.arrays import Array
from manifold_milvus.engine.expressions import NULL_PATHS
from manifold_milvus.engine.model import METADATA, Columns, Description, Field, IndexInfo
from manifold_milvus.errors import InvalidInputError, StaleError

_SLOTS = {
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
_TEMPLATE_SLOTS = {bool: "bool_data", int: "long_data", float: "double_data", str: "string_data"}
_TYPE_NAMES = {member.value: member.name for member in DataType}
to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def pairs(values: Mapping[str, Any]) -> list[Any]:
    return [
        common_pb2.KeyValuePair(key=key, value=value if isinstance(value, str) else to_json(value))
        for key, value in values.items()
    ]


def as_dict(messages: Iterable[Any]) -> dict[str, str]:
    return {pair.key: pair.value for pair in messages}


def declared_field(schema: Any) -> Field | None:
    """A pymilvus ``FieldSchema`` as a field, or None for anything else."""
    if not isinstance(schema, FieldSchema):
        return None
    params = {
        "mmap.enabled" if key == "mmap_enabled" else key: value
        for key, value in schema.params.items()
    }
    message = schema_pb2.FieldSchema(
        name=schema.name,
        data_type=schema.dtype,
        element_type=schema.element_type or 0,
        description=schema.description,
        type_params=pairs(params),
        is_primary_key=schema.is_primary,
        is_partition_key=schema.is_partition_key,
        is_clustering_key=schema.is_clustering_key,
        nullable=schema.nullable,
        default_value=schema.default_value,
    )
    return _read_field(message)


def _read_field(message: Any) -> Field:
    default = message.default_value.WhichOneof("data")
    return Field(
        name=message.name,
        type=_TYPE_NAMES.get(message.data_type, "UNKNOWN"),
        element=_TYPE_NAMES[message.element_type] if message.element_type else None,
        params=as_dict(message.type_params),
        primary=message.is_primary_key,
        partition_key=message.is_partition_key,
        clustering_key=message.is_clustering_key,
        nullable=message.nullable,
        default=getattr(message.default_value, default) if default else None,
        description=message.description,
    )


def schema_bytes(collection: Description) -> bytes:
    schema = schema_pb2.CollectionSchema(
        name=collection.address, enable_dynamic_field=collection.dynamic
    )
    for field in collection.fields:
        default = None if field.default is None else {_SLOTS[field.type]: field.default}
        schema.fields.add(
            name=field.name,
            data_type=DataType[field.type],
            element_type=DataType[field.element or "NONE"],
            type_params=pairs(field.params),
            is_primary_key=field.primary,
            is_partition_key=field.partition_key,
            is_clustering_key=field.clustering_key,
            nullable=field.nullable,
            default_value=default,
            description=field.description,
        )
    return bytes(schema.SerializeToString())


def read_description(address: str, reply: Any) -> Description:
    schema = reply.schema
    return Description(
        address,
        tuple(_read_field(message) for message in schema.fields if not message.is_dynamic),
        name=schema.name,
        id=reply.collectionID,
        dynamic=schema.enable_dynamic_field,
        properties=as_dict(reply.properties),
        aliases=tuple(reply.aliases),
        shards=reply.shards_num,
        partition_count=reply.num_partitions,
        consistency=common_pb2.ConsistencyLevel.Name(reply.consistency_level),
        extras=tuple(extra.name for extra in (*schema.functions, *schema.struct_array_fields)),
    )


def read_index(message: Any) -> IndexInfo:
    params: dict[str, Any] = as_dict(message.params)
    kind, metric = params.pop("index_type", "AUTOINDEX"), params.pop("metric_type", "NONE")
    params |= json.loads(params.pop("params", "{}"))
    return IndexInfo(
        field=message.field_name,
        type=kind,
        metric=None if metric == "NONE" else metric,
        params={key: int(v) if str(v).isdecimal() else v for key, v in params.items()},
        name=message.index_name,
    )


def write_columns(collection: Description, columns: Columns, target: Any) -> None:
    """Add a message for each column to ``target``, a request's ``fields_data``."""
    for name, column in columns.items():
        field = collection.by_name[name]
        data = target.add(field_name=name, type=DataType[field.type], is_dynamic=name == METADATA)
        if field.type == "FLOAT_VECTOR":
            data.vectors.dim = field.dim
            # Packed floats are their own bytes, so no Python float is made.
            raw = column.astype("<f4", copy=False).tobytes()
            packed = common_pb2.Blob(value=raw).SerializeToString()
            data.vectors.float_vector.MergeFromString(packed)
            continue
        values = column.tolist()
        if field.nullable or field.default is not None:
            data.valid_data.extend(value is not None for value in values)
            values = [value for value in values if value is not None]
        if field.type == "JSON":
            texts = (b"{}" if value == {} else to_json(value).encode() for value in values)
            data.scalars.json_data.data.extend(texts)
        elif field.element:
            lists = data.scalars.array_data
            lists.element_type = DataType[field.element]
            for value in values:
                getattr(lists.data.add(), _SLOTS[field.element]).data.extend(value)
        elif field.type in _SLOTS:
            getattr(data.scalars, _SLOTS[field.type]).data.extend(values)
        else:
            raise InvalidInputError(f"the field {name!r} is a {field.type}, which is not written")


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
    values = _scalars(message.scalars)
    if field.type == "JSON":
        values = read_json(values)
    elif field.element:
        values = list(map(_scalars, values))
    if valid := list(message.valid_data or getattr(message.scalars, "valid_data", ())):
        if len(values) < len(valid):
            rest = iter(values)
            values = [next(rest) if present else None for present in valid]
        values = [value if present else None for value, present in zip(values, valid, strict=True)]
    if field.name == METADATA:
        values = [row or {} for row in values]
        for row in values:
            row.pop(NULL_PATHS, None)
    return field.column(values)


def read_json(texts: Sequence[bytes]) -> list[Any]:
    return list(json.loads(b"[" + b",".join([text or b"null" for text in texts]) + b"]"))


def _scalars(message: Any) -> list[Any]:
    slot = message.WhichOneof("data")
    return list(getattr(message, slot).data[:]) if slot else []


def query_vectors(field: Field, vectors: Array) -> bytes:
    """In the field's own type, which is all that most servers take."""
    kind, vectors = common_pb2.PlaceholderType.FloatVector, vectors.astype("<f4", copy=False)
    if field.type == "FLOAT16_VECTOR":
        kind, vectors = (
            common_pb2.PlaceholderType.Float16Vector,
            vectors.clip(-65504, 65504).astype("<f2"),
        )
    elif field.type == "BFLOAT16_VECTOR":
        rounded = (vectors.view("<u4") + 0x8000) >> 16
        kind, vectors = common_pb2.PlaceholderType.BFloat16Vector, rounded.astype("<u2")
    rows = map(np.ndarray.tobytes, vectors)
    group = common_pb2.PlaceholderGroup()
    group.placeholders.add(tag="$0", type=kind, values=rows)
    return bytes(group.SerializeToString())


def templates(values: Mapping[str, Any]) -> dict[str, Any]:
    def message(value: Any) -> Any:
        if isinstance(value, str):
            return schema_pb2.TemplateValue(string_val=value)
        slot = _TEMPLATE_SLOTS[type(value[0])]
        return schema_pb2.TemplateValue(array_val={slot: {"data": value}})

    return {name: message(value) for name, value in values.items()}
