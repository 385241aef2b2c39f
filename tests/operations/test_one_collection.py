"""A call has one collection, whatever happens to its name or alias meanwhile."""

import time
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

from manifold_milvus import Euclidean, ManifoldClient, ManifoldMilvusError, admin
from manifold_milvus.errors import ReplacedError
from manifold_milvus.store import swap
from tests import faults

POINTS = np.random.default_rng(0).normal(size=(30, 3))


def fill(client, name, colour):
    shift = 100 if colour == "green" else 0
    client.upsert(name, POINTS + shift, range(30), {"colour": [colour] * 30})


def contents(client, name):
    rows = client.query(name, consistency_level="Strong")
    return [row | {"point": row["point"].tolist()} for row in rows]


class Pair:
    """Two collections with the same ids. ``swap`` gives the name ``live`` to the other."""

    def __init__(self, client, name, by):
        self.client, self.by, self.live = client, by, f"{name}_live"
        self.names = {"blue": f"{name}_blue", "green": f"{name}_green"}
        for own in self.names.values():
            client.create_collection(own, Euclidean(n=3), POINTS)
        self.holder = "blue"
        if by == "alias":
            client.milvus.create_alias(self.names["blue"], self.live)
        else:
            client.milvus.rename_collection(self.names["blue"], self.live)

    def name_of(self, colour):
        return self.live if self.by == "rename" and colour == self.holder else self.names[colour]

    def swap(self):
        milvus, other = self.client.milvus, "green" if self.holder == "blue" else "blue"
        if self.by == "alias":
            milvus.alter_alias(self.names[other], self.live)
        else:
            milvus.rename_collection(self.live, self.names[self.holder])
            milvus.rename_collection(self.names[other], self.live)
        self.holder = other

    def reset(self):
        if self.holder != "blue":
            self.swap()
        for colour in self.names:
            fill(self.client, self.name_of(colour), colour)


def swapping_before(number, pair):
    """A hook that swaps just before the request with this number."""
    numbers = count()

    def hook(verb, send):
        if next(numbers) == number:
            pair.swap()
        return send()

    return faults.intercepted(hook)


@pytest.mark.parametrize("by", ["alias", "rename"])
@pytest.mark.parametrize("verb", ["delete", "update"])
def test_a_write_never_carries_one_collections_rows_to_another(client, name, by, verb):
    pair = Pair(client, name, by)
    for number in count():
        pair.reset()
        expected = contents(client, pair.name_of("green"))
        with swapping_before(number, pair), suppress(ManifoldMilvusError):
            if verb == "delete":
                client.delete(pair.live, filter='colour == "blue"')
            else:
                client.update(pair.live, range(30), {"seen": [1] * 30})
        green, blue = (contents(client, pair.name_of(colour)) for colour in ("green", "blue"))
        updated = [row | {"seen": 1} for row in expected]
        # A call that starts afresh has left the first collection alone.
        assert green == expected or (green == updated and "seen" not in blue[0]), number
        if pair.holder == "blue":
            assert number > 1
            assert blue == [] or "seen" in blue[0]
            return


@pytest.mark.parametrize("by", ["alias", "rename"])
def test_a_search_is_answered_by_one_collection(client, name, by):
    pair = Pair(client, name, by)
    for number in count():
        pair.reset()
        with swapping_before(number, pair):
            (hits,) = client.search(pair.live, POINTS[0], output_fields=["colour"])
        assert len(hits) == 10
        assert (
            len(
                {(hit["entity"]["colour"] == "green", hit["distance"] > 50) for hit in hits}
                - {(True, True), (False, False)}
            )
            == 0
        )
        if pair.holder == "blue":
            return


def test_a_build_lands_on_the_collection_that_it_read(lite):
    pair = Pair(lite, "c", "alias")
    pair.reset()
    lite.build_spectral("c_green", rank=4)
    with faults.after_first("Query", pair.swap):
        assert lite.build_spectral(pair.live, rank=8)["rank"] == 8
    ranks = [lite.describe_collection(own)["spectral"]["rank"] for own in pair.names.values()]
    assert ranks == [8, 4]


def test_an_import_stays_with_its_collection(lite, tmp_path, monkeypatch):
    monkeypatch.setattr("manifold_milvus.formats.limits.CHUNK_ROWS", 10)
    pair = Pair(lite, "c", "alias")
    np.savez(tmp_path / "in.npz", points=POINTS, ids=range(30))
    with faults.after_first("Insert", pair.swap):
        assert admin.import_files(lite, pair.live, [tmp_path / "in.npz"])["count"] == 30
    assert [lite.count(own) for own in pair.names.values()] == [30, 0]


@pytest.mark.parametrize("by", ["alias", "rename"])
def test_an_iterator_stays_with_its_collection_or_fails(lite, by):
    pair = Pair(lite, "c", by)
    pair.reset()
    rows = lite.query_iterator(pair.live, 7)
    hits = lite.search_iterator(pair.live, POINTS[0], 7, output_fields=["colour"])
    next(rows), next(hits)
    pair.swap()
    if by == "alias":
        assert [row["colour"] for page in rows for row in page] == ["blue"] * 23
        assert [hit["entity"]["colour"] for page in hits for hit in page] == ["blue"] * 23
    else:
        for pages in (rows, hits):
            with pytest.raises(ReplacedError):
                next(pages)


def test_an_iterator_follows_any_number_of_reindexes(lite):
    lite.create_collection("c", Euclidean(n=3))
    fill(lite, "c", "blue")
    rows = lite.query_iterator("c", 7)
    for _ in range(3):
        admin.reindex(lite, "c")
    assert sum(map(len, rows)) == 30


def test_a_corrected_clock_has_no_lasting_effect(lite_uri, monkeypatch):
    now = time.time_ns()

    def set_clock(seconds):
        monkeypatch.setattr(time, "time_ns", lambda: now + seconds * 10**9)

    with ManifoldClient(lite_uri) as client:
        client.create_collection("brief", Euclidean(n=3), ttl=60)
        client.create_collection("c", Euclidean(n=3))
        set_clock(86_400)
        fill(client, "c", "blue")
        client.build_spectral("c", rank=4)

        set_clock(0)
        fill(client, "brief", "blue")
        assert client.build_spectral("c", rank=8)["rank"] == 8
        # Under a clock that stands still, each write must still change the stamp.
        for shift in range(3):
            client.upsert("c", POINTS[0] + shift, 0)
            assert client.search("c", POINTS[0] + shift, limit=1).distances == 0
        set_clock(61)
        assert client.count("brief") == 0
        assert len(client.milvus.list_collections()) == 3


def test_a_reindex_leaves_a_newcomer_its_name(lite, monkeypatch):
    lite.create_collection("c", Euclidean(n=3))
    fill(lite, "c", "blue")
    real = swap.swap

    def overtaken(*arguments):
        lite.milvus.rename_collection("c", "former")
        lite.create_collection("c", Euclidean(n=3))
        fill(lite, "c", "green")
        real(*arguments)

    monkeypatch.setattr(swap, "swap", overtaken)
    with pytest.raises(ManifoldMilvusError, match="taken the name"):
        admin.reindex(lite, "c")
    assert lite.count("c", "colour == 'green'") == 30
    assert sorted(lite.milvus.list_collections()) == ["c", "former"]


def test_the_original_of_a_reindex_that_was_killed_late_never_comes_back(lite, monkeypatch):
    lite.create_collection("c", Euclidean(n=3))
    fill(lite, "c", "blue")
    with monkeypatch.context() as patch:
        patch.setattr(swap, "release", lambda *_: None)
        admin.reindex(lite, "c")
    assert len(lite.milvus.list_collections()) == 2
    lite.delete("c", range(10))
    lite.milvus.drop_collection("c")
    assert not lite.has_collection("c")


def test_a_wrapped_client_that_changes_its_database_is_refused(lite):
    lite.create_collection("c", Euclidean(n=3))
    lite.milvus.create_database("other")
    lite.milvus.use_database("other")
    for call in (lite.count, lite.drop_collection):
        with pytest.raises(ManifoldMilvusError, match="changed its database"):
            call("c")
