"""Columns in forms that only some servers send or hold."""

import numpy as np
import pytest
from pymilvus import DataType, MilvusClient
from pymilvus.grpc_gen import milvus_pb2 as pb

from manifold_milvus import InvalidInputError
from manifold_milvus.engine import codec
from manifold_milvus.schema import Description, Field, objects

KEY = Field(name="id", type="INT64", primary=True)


def written(field, **columns):
    collection, request = Description("c", (KEY, field)), pb.InsertRequest()
    codec.write_columns(collection, {"id": np.arange(3), **columns}, request.fields_data)
    return collection, request.fields_data


def test_nulls_without_placeholders_keep_their_places():
    optional = Field(name="n", type="INT64", nullable=True)
    collection, messages = written(optional, n=objects([7, None, 9]))
    assert list(messages[1].scalars.long_data.data) == [7, 9]
    assert codec.read_columns(collection, ["n"], messages)["n"].tolist() == [7, None, 9]


def test_a_field_of_an_unknown_type_is_left_out_or_refused():
    sparse = Field(name="s", type="SPARSE_FLOAT_VECTOR")
    assert [message.field_name for message in written(sparse)[1]] == ["id"]
    with pytest.raises(InvalidInputError, match="is not written"):
        written(sparse, s=objects([{}] * 3))


def test_an_owners_timestamps_come_back_as_text(lite):
    schema = MilvusClient.create_schema()
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("v", DataType.FLOAT_VECTOR, dim=2)
    schema.add_field("at", DataType.TIMESTAMPTZ)
    indexes = MilvusClient.prepare_index_params()
    indexes.add_index("v", "FLAT", metric_type="L2")
    lite.milvus.create_collection("c", schema=schema, index_params=indexes)
    lite.milvus.insert("c", [{"id": 1, "v": [0.0, 1.0], "at": "2026-01-02T03:04:05Z"}])
    lite.attach("c")
    assert lite.get("c", 1, ["at"]) == [{"id": 1, "at": "2026-01-02T03:04:05+00:00"}]
