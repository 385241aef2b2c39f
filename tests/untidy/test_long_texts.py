"""Requests are sized by earlier replies, and later rows may be far larger."""

import numpy as np
import pytest

from manifold_milvus import ManifoldClient
from tests import plain

VECTORS = np.random.default_rng(0).normal(size=(2000, 4))
TEXTS = ["short"] * 10 + ["long" * 15_000] * 1990


@pytest.mark.parametrize("uri", ["server"], indirect=True)
def test_long_texts_after_short_ones_are_all_read(uri, client, name):
    plain.create(client.milvus, name, 4, text=65_535)
    plain.insert(client.milvus, name, VECTORS[:10], text=TEXTS[:10])
    with ManifoldClient(uri) as other:
        for reader in (client, other):
            assert len(reader.query(name, "", ["text"], consistency_level="Strong")) == 10
        for ids in np.array_split(np.arange(10, 2000), 4):
            plain.insert(
                client.milvus, name, VECTORS[ids], ids.tolist(), text=[TEXTS[-1]] * len(ids)
            )
        for rows in (client.query(name, "", ["text"]), other.get(name, range(2000), ["text"])):
            assert [row["text"] for row in rows] == TEXTS
