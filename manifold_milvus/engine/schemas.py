"""Our descriptions of collections and indexes, to and from pymilvus's."""

from collections.abc import Mapping
from typing import Any

from pymilvus import CollectionSchema, DataType, FieldSchema
from pymilvus.grpc_gen import common_pb2

from manifold_milvus.engine.codec import to_json
from manifold_milvus.schema import Description, Field, IndexInfo

_INDEX_STATUS = ("total_rows", "indexed_rows", "pending_index_rows", "state")


def declared_field(schema: Any) -> Field | None:
    """A pymilvus ``FieldSchema`` as a field, or None for anything else."""
    if not isinstance(schema, FieldSchema):
        return None
    return _read_field(schema.to_dict() | {"default_value": schema.default_value})


def read_description(found: Mapping[str, Any]) -> Description:
    """From what ``MilvusClient.describe_collection`` returns."""
    return Description(
        found["collection_name"],
        tuple(_read_field(field) for field in found["fields"] if not field.get("is_dynamic")),
        id=found["collection_id"],
        dynamic=found["enable_dynamic_field"],
        properties=found["properties"],
        aliases=tuple(found["aliases"]),
        shards=found["num_shards"],
        partition_count=found["num_partitions"],
        consistency=common_pb2.ConsistencyLevel.Name(found["consistency_level"]),
        functions=tuple(function["name"] for function in found["functions"]),
    )


def _read_field(found: Mapping[str, Any]) -> Field:
    element, default = found.get("element_type"), found.get("default_value")
    params = {
        key.replace("mmap_enabled", "mmap.enabled"): text if type(text) is str else to_json(text)
        for key, text in found.get("params", {}).items()
    }
    return Field(
        name=found["name"],
        type=DataType(found["type"]).name,
        element=DataType(element).name if element else None,
        params=params,
        primary=found.get("is_primary", False),
        partition_key=found.get("is_partition_key", False),
        clustering_key=found.get("is_clustering_key", False),
        nullable=found.get("nullable", False),
        default=None if default is None else getattr(default, default.WhichOneof("data")),
        description=found["description"],
    )


def collection_schema(collection: Description) -> CollectionSchema:
    fields = list(map(_field_schema, collection.fields))
    return CollectionSchema(fields, enable_dynamic_field=collection.dynamic)


def _field_schema(field: Field) -> FieldSchema:
    options: dict[str, Any] = {
        key.replace("mmap.enabled", "mmap_enabled"): _number_or_text(text)
        for key, text in field.params.items()
    }
    if field.element:
        options["element_type"] = DataType[field.element]
    if field.default is not None:
        options["default_value"] = field.default
    return FieldSchema(
        field.name,
        DataType[field.type],
        field.description,
        is_primary=field.primary,
        is_partition_key=field.partition_key,
        is_clustering_key=field.clustering_key,
        nullable=field.nullable,
        **options,
    )


def read_index(found: Mapping[str, Any]) -> IndexInfo:
    """From what ``MilvusClient.describe_index`` returns."""
    params = {key: value for key, value in found.items() if key not in _INDEX_STATUS}
    params |= params.pop("params", None) or {}
    metric = params.pop("metric_type", "NONE")
    return IndexInfo(
        field=params.pop("field_name"),
        name=params.pop("index_name"),
        type=params.pop("index_type", "AUTOINDEX"),
        metric=None if metric == "NONE" else metric,
        params={key: _number_or_text(value) for key, value in params.items()},
    )


def _number_or_text(value: Any) -> Any:
    return int(value) if str(value).isdecimal() else value
