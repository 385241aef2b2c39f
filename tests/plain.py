"""Collections as plain pymilvus makes them."""

import numpy as np
from pymilvus import DataType


def create(milvus, name, dim, metric="L2", index_type="FLAT", *, dynamic=False, **texts):
    """With the fields id and vector, and a text field of each given ``max_length``."""
    schema = milvus.create_schema(enable_dynamic_field=dynamic)
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("vector", DataType.FLOAT_VECTOR, dim=dim)
    for field, length in texts.items():
        schema.add_field(field, DataType.VARCHAR, max_length=length)
    indexes = milvus.prepare_index_params()
    graph = {"M": 16, "efConstruction": 100} if index_type == "HNSW" else {}
    indexes.add_index("vector", index_type, metric_type=metric, params=graph)
    milvus.create_collection(name, schema=schema, index_params=indexes)


def insert(milvus, name, vectors, ids=None, **columns):
    columns |= {"id": range(len(vectors)) if ids is None else ids}
    columns |= {"vector": np.asarray(vectors, np.float32)}
    rows = zip(*columns.values(), strict=True)
    milvus.insert(name, [dict(zip(columns, row, strict=True)) for row in rows])
