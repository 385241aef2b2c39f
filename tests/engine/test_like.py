"""In a pattern, a backslash makes the next %, _ or backslash plain."""

import random
import sqlite3
from contextlib import closing
from itertools import product

import numpy as np
import pytest

from manifold_milvus import Euclidean, InvalidInputError, Snapshot

TEXTS = ["".join(marks) for size in range(4) for marks in product("a\\%_", repeat=size)]
POINTS = np.random.default_rng(0).normal(size=(len(TEXTS), 2))
MARKS = ["a", "%", "_", r"\\", r"\%", r"\_"]
PATTERNS = ["".join(marks) for size in range(4) for marks in product(MARKS, repeat=size)]


def by_sql(word, pattern):
    with closing(sqlite3.connect(":memory:")) as database:
        question = f"select ? {word} ? escape '\\'"
        answers = [database.execute(question, (text, pattern)).fetchone()[0] for text in TEXTS]
    return np.flatnonzero(answers).tolist()


def fill(client, name):
    client.create_collection(name, Euclidean(n=2), fields={"path": str})
    client.insert(name, POINTS, range(len(TEXTS)), {"path": TEXTS, "free": TEXTS})
    return client


def refused_patterns(client, name):
    """Every other pattern must find the rows that SQLite finds."""
    draw, refused = random.Random(0), set()
    for pattern in PATTERNS:
        key, word = draw.choice(["path", "free"]), draw.choice(["like", "not like"])
        try:
            rows = client.query(name, f"{key} {word} {{p}}", ["id"], filter_params={"p": pattern})
        except InvalidInputError:
            refused.add(pattern)
        else:
            assert [row["id"] for row in rows] == by_sql(word, pattern), (key, word, pattern)
    return refused


def test_a_pattern_means_what_it_does_in_sql_or_is_refused(client, name, uri):
    refused = refused_patterns(fill(client, name), name)
    assert refused.isdisjoint([r"a\\%", r"\\\\%", r"\\\%%", r"\\a", r"\\\_"])
    assert not (refused and uri.endswith(".db"))


def test_lite_in_another_process_is_sent_no_escapes(simulated):
    refused = refused_patterns(fill(simulated("milvus_lite-3.2.2")[1], "c"), "c")
    assert all("\\" in pattern for pattern in refused)


@pytest.mark.parametrize("pattern", [r"%\\a", r"%a\%", r"%a\%%"])
def test_a_server_is_not_sent_an_escape_that_some_misread(simulated, pattern):
    client = fill(simulated("2.6.12")[1], "c")
    with pytest.raises(InvalidInputError, match="backslash"):
        client.count("c", "path like {p}", filter_params={"p": pattern})


def test_a_snapshot_answers_every_pattern():
    snapshot = Snapshot.of(Euclidean(n=2), POINTS, metadata={"path": TEXTS})
    for pattern in PATTERNS:
        found = snapshot.search([0, 0], "path like {p}", 99, filter_params={"p": pattern})
        assert sorted(found.ids[0]) == by_sql("like", pattern), pattern


def test_a_delete_spares_a_folder_and_refuses_a_stray_backslash(client, name):
    fill(client, name)
    for pattern in (r"\a%", "a\\", "%\\\\\\"):
        with pytest.raises(InvalidInputError, match="double"):
            client.delete(name, filter="path not like {p}", filter_params={"p": pattern})
    client.delete(name, filter=r'not (path like "a\\\\%")')
    left = [row["path"] for row in client.query(name)]
    assert left == [text for text in TEXTS if text.startswith("a\\")]
