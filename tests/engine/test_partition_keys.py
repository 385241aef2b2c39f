"""A server reads only the partitions that a filter names, so it must name all that it needs."""

import random
from dataclasses import replace

import numpy as np
import pytest

from manifold_milvus import Euclidean
from manifold_milvus.engine import Capabilities
from manifold_milvus.filters.parsing import parse, undeclared
from manifold_milvus.filters.spelling import Expression
from manifold_milvus.schema import Description, Field

ROWS = [{"tenant": f"t{n % 20}", "level": n % 7, "tags": [n % 3]} for n in range(140)]
POINTS = np.random.default_rng(0).normal(size=(len(ROWS), 2))
TESTS = {
    'tenant == "t0"': lambda row: row["tenant"] == "t0",
    'tenant in ["t1", "t2"]': lambda row: row["tenant"] in ("t1", "t2"),
    'tenant != "t1"': lambda row: row["tenant"] != "t1",
    'tenant > "t5"': lambda row: row["tenant"] > "t5",
    "tenant in []": lambda row: False,
    "level in [1, 2]": lambda row: row["level"] in (1, 2),
    "level == 3": lambda row: row["level"] == 3,
    "level % 2 == 0": lambda row: row["level"] % 2 == 0,
    "json_contains(tags, 1)": lambda row: 1 in row["tags"],
}


def random_filter(draw, depth=3):
    word = draw.choice(["and", "or", "or", "not", ""]) if depth else ""
    if not word:
        return draw.choice(list(TESTS.items()))
    left, first = random_filter(draw, depth - 1)
    if word == "not":
        return f"not ({left})", lambda row: not first(row)
    right, second = random_filter(draw, depth - 1)
    join = all if word == "and" else any
    return f"({left}) {word} ({right})", lambda row: join([first(row), second(row)])


@pytest.fixture
def tenants(client, name):
    """Milvus 2.3.5 prunes as all up to 2.5.13 do, so it is sent what those are sent."""
    engine = client.catalog.engine
    dialect = replace(engine.capabilities.dialect, misplaces_upserts=False)
    engine._capabilities = replace(engine.capabilities, dialect=dialect)
    fields = {"tenant": str, "level": int}
    client.create_collection(name, Euclidean(n=2), fields=fields, partition_key="tenant")
    # Without ids, since an old server misplaces the rows of an upsert.
    ids = client.insert(name, POINTS, metadata=ROWS)["ids"]
    return dict(zip(ids, ROWS, strict=True))


def test_no_filter_loses_a_partition(client, name, tenants):
    draw = random.Random(0)
    for _ in range(200):
        text, truth = random_filter(draw)
        found = {row["id"] for row in client.query(name, text, ["id"])}
        assert found == {id_ for id_, row in tenants.items() if truth(row)}, text


def test_search_and_delete_reach_the_other_side_of_an_or(client, name, tenants):
    text = 'tenant == "t0" or level in [1, 2]'
    expected = {
        id_ for id_, row in tenants.items() if row["tenant"] == "t0" or 0 < row["level"] < 3
    }
    assert set(client.search(name, POINTS[0], text, limit=140).ids[0]) == expected
    assert client.delete(name, filter=text) == {"delete_count": len(expected)}
    assert {row["id"] for row in client.query(name)} == tenants.keys() - expected


@pytest.mark.parametrize("version", ["v2.4.0", "v2.5.13", "2.6.20"])
@pytest.mark.parametrize(
    "text",
    [
        'tenant == "a"',
        '(tenant == "a") and ((level == 1) or (level > 5))',
        '(tenant == "a") or ((tenant in ["b","c"]) and (level == 1))',
    ],
)
def test_a_filter_that_stays_within_some_tenants_is_sent_as_it_is(version, text):
    fields = (
        Field(name="id", type="INT64", primary=True),
        Field(name="tenant", type="VARCHAR", partition_key=True),
        Field(name="level", type="INT64"),
    )
    collection = Description("c", fields)
    filter = parse(text, None, undeclared)
    assert Expression(filter, collection, Capabilities.of(version).dialect).text == text
