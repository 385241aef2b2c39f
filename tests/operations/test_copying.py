"""Importing a collection that someone else made."""

import pytest
from pymilvus import DataType, MilvusClient

from manifold_milvus import InvalidInputError, InvalidPointError, StoreError, admin


@pytest.fixture
def plain(client, name):
    schema, indexes = MilvusClient.create_schema(), MilvusClient.prepare_index_params()
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("v", DataType.FLOAT_VECTOR, dim=2)
    indexes.add_index("v", "FLAT", metric_type="IP")
    client.milvus.create_collection(f"{name}_plain", schema=schema, index_params=indexes)
    client.milvus.insert(f"{name}_plain", [{"id": n, "v": [n, 0.0]} for n in range(3)])
    return f"{name}_plain"


def test_a_vector_that_is_no_point_is_not_passed_over(client, name, plain):
    with pytest.raises(InvalidPointError, match=r"\(id 0\)"):
        admin.import_collection(client, name, plain, "sphere")
    assert admin.import_collection(client, name, plain, "euclidean")["count"] == 3


def test_a_released_partition_is_not_passed_over(client, name, plain):
    if not client.catalog.engine.capabilities.distributed:
        pytest.skip("Milvus Lite releases no partition")
    client.milvus.create_partition(plain, "cold")
    client.milvus.insert(plain, [{"id": 7, "v": [1.0, 1.0]}], partition_name="cold")
    client.milvus.release_partitions(plain, ["cold"])
    with pytest.raises(StoreError):
        admin.import_collection(client, name, plain, "euclidean")
    client.milvus.load_collection(plain)
    assert admin.import_collection(client, name, plain, "euclidean")["count"] == 4


def test_a_field_is_chosen_among_several(lite):
    schema, indexes = MilvusClient.create_schema(), MilvusClient.prepare_index_params()
    schema.add_field("id", DataType.INT64, is_primary=True)
    for field in "ab":
        schema.add_field(field, DataType.FLOAT_VECTOR, dim=2)
        indexes.add_index(field, "FLAT", metric_type="L2")
    lite.milvus.create_collection("plain", schema=schema, index_params=indexes)
    lite.milvus.insert("plain", [{"id": 1, "a": [1.0, 2.0], "b": [3.0, 4.0]}])
    with pytest.raises(InvalidInputError, match="--key"):
        admin.import_collection(lite, "c", "plain", "euclidean")
    lite.attach("plain", vector_field="a")
    with pytest.raises(InvalidInputError, match="detach it"):
        admin.import_collection(lite, "c", "plain", "euclidean", vector_field="b")
    lite.detach("plain")
    admin.import_collection(lite, "c", "plain", "euclidean", vector_field="b")
    (row,) = lite.query("c")
    assert (row.pop("point").tolist(), row) == ([3, 4], {"id": 1})
