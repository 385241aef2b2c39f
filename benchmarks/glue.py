"""What one writes without this library: TangentSpace, an HNSW index, and a rerank of 100."""

import base64

import numpy as np
from pymilvus import DataType
from pyriemann.geometry.distance import pairwise_distance
from pyriemann.tangentspace import TangentSpace

from benchmarks.harness import scratch_name


class Glue:
    """``codec`` is "array" or "base64"; benchmarks compare with whichever is faster."""

    def __init__(self, milvus, sample, codec):
        self.milvus, self.name, self.codec, self.n = milvus, scratch_name(), codec, sample.shape[1]
        self.tangent = TangentSpace().fit(sample)
        schema = milvus.create_schema()
        schema.add_field("id", DataType.INT64, is_primary=True)
        schema.add_field("vector", DataType.FLOAT_VECTOR, dim=self.n * (self.n + 1) // 2)
        if codec == "array":
            schema.add_field(
                "point", DataType.ARRAY, element_type=DataType.DOUBLE, max_capacity=self.n**2
            )
        else:
            schema.add_field("point", DataType.VARCHAR, max_length=65_535)
        index = milvus.prepare_index_params()
        index.add_index("vector", "HNSW", metric_type="L2", params={"M": 16, "efConstruction": 200})
        milvus.create_collection(
            self.name, schema=schema, index_params=index, consistency_level="Session"
        )

    def insert(self, points):
        for start in range(0, len(points), 2000):
            part = points[start : start + 2000]
            vectors = self.tangent.transform(part).astype(np.float32)
            if self.codec == "array":
                stored = part.reshape(len(part), -1).tolist()
            else:
                stored = [base64.b64encode(point.tobytes()).decode() for point in part]
            rows = [
                {"id": start + n, "vector": vectors[n], "point": stored[n]}
                for n in range(len(part))
            ]
            self.milvus.insert(self.name, rows)

    def search(self, queries, limit=10, candidates=100):
        vectors = list(self.tangent.transform(queries).astype(np.float32))
        params = {"params": {"ef": max(64, candidates)}}
        replies = self.milvus.search(
            self.name, vectors, limit=candidates, output_fields=["point"], search_params=params
        )
        found = []
        for query, hits in zip(queries, replies, strict=True):
            stored = [hit["entity"]["point"] for hit in hits]
            if self.codec == "base64":
                stored = np.frombuffer(b"".join(map(base64.b64decode, stored)))
            distances = pairwise_distance(query[None], np.reshape(stored, (-1, self.n, self.n)))[0]
            found.append(np.array(hits.ids)[np.argsort(distances)[:limit]])
        return found

    def drop(self):
        self.milvus.drop_collection(self.name)
