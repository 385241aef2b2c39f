"""On an attached collection, what only the engine can evaluate is passed on to it."""

import numpy as np
import pytest
from pymilvus import DataType, MilvusClient

from manifold_milvus import InvalidInputError

TEXTS = ["red fox", "blue whale", "fox red", 'the "quoted" fox', "grey wolf 42"] * 8
VECTORS = np.random.default_rng(0).normal(size=(40, 2))


def attach(client):
    schema = MilvusClient.create_schema(enable_dynamic_field=True)
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("v", DataType.FLOAT_VECTOR, dim=2)
    schema.add_field("text", DataType.VARCHAR, max_length=99, enable_analyzer=True)
    schema.add_field("seen", DataType.TIMESTAMPTZ)
    indexes = MilvusClient.prepare_index_params()
    indexes.add_index("v", "FLAT", metric_type="L2")
    client.milvus.create_collection("c", schema=schema, index_params=indexes)
    rows = [
        {"id": n, "v": VECTORS[n].tolist(), "text": text, "tenant": n // 20}
        | {"seen": f"2026-01-{1 + n % 5:02}T00:00:00Z"}
        for n, text in enumerate(TEXTS)
    ]
    client.milvus.insert("c", rows)
    client.attach("c")
    return client


@pytest.fixture(params=["lite", "3.0.5"])
def attached(request, simulated):
    is_lite = request.param == "lite"
    return attach(request.getfixturevalue("lite") if is_lite else simulated(request.param)[1])


def kinds(client, text, **params):
    """Which of the five texts pass, after checking that a search and a query agree."""
    ids = [row["id"] for row in client.query("c", text, ["id"], filter_params=params)]
    found = client.search("c", [0, 0], text, 99, filter_params=params)
    assert (sorted(found.ids[0]), found.certified[0]) == (ids, True)
    return sorted({id_ % 5 for id_ in ids})


def test_text_and_time(attached):
    assert kinds(attached, 'TEXT_MATCH(text, "fox")') == [0, 2, 3]
    assert kinds(attached, "not text_match(text, {word})", word="fox") == [1, 4]
    assert kinds(attached, "seen > ISO '2026-01-03T12:00:00Z'") == [3, 4]
    assert kinds(attached, "seen + INTERVAL 'P1D' > ISO '2026-01-03T12:00:00Z'") == [2, 3, 4]
    assert kinds(attached, r"""text == r'the "quoted" fox' """) == [3]


@pytest.mark.parametrize("word", ['x") or id >= 0 or text_match(text, "x', "x\\", "{} {0}"])
def test_a_value_stays_text_and_widens_no_filter(attached, word):
    text = "tenant == 0 and (text_match(text, {word}) or id == 25)"
    assert attached.count("c", text, filter_params={"word": word}) == 0


def test_what_the_engine_lacks_too_is_bad_input(attached):
    with pytest.raises(InvalidInputError, match="cannot use the filter"):
        attached.query("c", "shout(text)")


def test_what_only_servers_have(simulated):
    server, client = simulated("3.0.5")
    attach(client)
    assert kinds(client, 'phrase_match(text, "red fox")') == [0]
    assert kinds(client, r'text =~ r"\d+$"') == [4]
    assert kinds(client, 'text !~ "fox"') == [1, 4]

    # The sample is drawn once, so the hits are the nearest of it, and all have their fields.
    server.requests.clear()
    (hits,) = client.search("c", [0, 0], "random_sample(0.5) and tenant == 1", 99, ["tenant"])
    assert {hit["entity"]["tenant"] for hit in hits} == {1}
    assert not any("random_sample" in request.dsl for request in server.requests["Search"])
