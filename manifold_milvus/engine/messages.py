"""The requests that read and write rows.

Each is what pymilvus sends for the same operation. ``tests/engine/test_messages.py`` pins them to
its own, and lists the differences with their reasons.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pymilvus.grpc_gen import common_pb2
from pymilvus.grpc_gen import milvus_pb2 as pb

from manifold_milvus.engine import codec
from manifold_milvus.engine.model import Scope, VectorQuery
from manifold_milvus.schema import Columns, Description


class Consistency(NamedTuple):
    """What a read waits for."""

    level: str
    timestamp: int


def search(scope: Scope, filter: str, query: VectorQuery, consistency: Consistency) -> Any:
    field = scope.collection.by_name[query.index.field]
    params = {
        "topk": query.count,
        "round_decimal": -1,
        "ignore_growing": False,
        **_collection_id(scope.collection),
        "metric_type": query.index.metric,
        "anns_field": field.name,
        "params": codec.to_json({**query.params, "metric_type": query.index.metric}),
    }
    return pb.SearchRequest(
        dsl=filter,
        dsl_type=common_pb2.BoolExprV1,
        placeholder_group=codec.query_vectors(field, query.vectors),
        nq=len(query.vectors),
        output_fields=query.fields,
        search_params=_pairs(params),
        **_read(scope, consistency),
    )


def query(
    scope: Scope, filter: str, fields: Sequence[str], limit: int | None, consistency: Consistency
) -> Any:
    params = {
        **_collection_id(scope.collection),
        **({"limit": limit} if limit else {}),
        "ignore_growing": False,
        "reduce_stop_for_best": False,
    }
    return pb.QueryRequest(
        expr=filter,
        output_fields=fields,
        query_params=_pairs(params),
        **_read(scope, consistency),
    )


def first_rows(
    scope: Scope, filter: str, fields: Sequence[str], limit: int, consistency: Consistency
) -> Any:
    """An iterator's page, which alone is in order of key.

    A server reads it as of its timestamp, so the small numbers that stand for levels are left out.
    """
    if consistency.level != "Session":
        consistency = consistency._replace(timestamp=0)
    request = query(scope, filter, fields, limit, consistency)
    request.query_params.add(key="iterator", value="True")
    return request


def server_time() -> Any:
    return pb.AllocTimestampRequest()


def write(verb: str, collection: Description, rows: Columns) -> Any:
    """``verb`` is Insert or Upsert."""
    request = getattr(pb, f"{verb}Request")(
        collection_name=collection.name, num_rows=len(rows[collection.key.name])
    )
    codec.write_columns(collection, rows, request.fields_data)
    return request


def as_upsert(insert: Any) -> Any:
    names = ("collection_name", "num_rows", "fields_data")
    return pb.UpsertRequest(**{name: getattr(insert, name) for name in names})


def delete(collection: Description, filter: str) -> Any:
    return pb.DeleteRequest(collection_name=collection.name, expr=filter)


def _read(scope: Scope, consistency: Consistency) -> dict[str, Any]:
    return {
        "collection_name": scope.collection.name,
        "partition_names": scope.partitions,
        "consistency_level": consistency.level,
        "guarantee_timestamp": consistency.timestamp,
    }


def _collection_id(collection: Description) -> dict[str, int]:
    """With it, newer servers refuse a read once the name is another collection's."""
    return {"collection_id": collection.id} if collection.id else {}


def _pairs(values: Mapping[str, Any]) -> list[dict[str, str]]:
    return [{"key": key, "value": str(value)} for key, value in values.items()]
