"""Seeded operations against a dict. ``--thorough`` makes 100,000 of them on each engine."""

import random
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count
from multiprocessing import get_context

import numpy as np
import pytest

from manifold_milvus import SPD, DuplicateIdError, InvalidInputError, ManifoldClient, admin
from tests import faults, oracles
from tests.oracles import assert_brute_force

POINTS, QUERIES = np.split(oracles.covariances(420), [400])
DISTANCES = oracles.spd(QUERIES, POINTS)
PARTITIONS = ["_default", "a", "b"]
MOMENT = datetime(2026, 1, 1, tzinfo=UTC)


class Machine:
    """``rows`` maps each id to the number of its point, its partition and its metadata."""

    def __init__(self, uri, name):
        self.uri, self.name, self.draw, self.rows = uri, f"{name}_live", random.Random(0), {}
        self.client = ManifoldClient(uri)
        # Every call goes through an alias, which moves between two collections.
        self.target, self.other, self.other_rows = name, f"{name}_other", {}
        for own in (self.target, self.other):
            self.client.create_collection(
                own, SPD(n=3), POINTS, fields={"n": int, "seen": datetime}
            )
            for partition in PARTITIONS[1:]:
                self.client.create_partition(own, partition)
        self.client.milvus.create_alias(self.target, self.name)
        self.local = self.client.snapshot(self.name)

    def swap_alias(self):
        self.client.milvus.alter_alias(self.other, self.name)
        self._swapped()

    def swap_alias_during_a_write(self):
        """The call stays with the collection that it began with."""
        write = self.draw.choice([self.delete_by_filter, self.update, self.delete])
        move = partial(self.client.milvus.alter_alias, self.other, self.name)
        with faults.after_first("Query", move):
            write()
        self._swapped()

    def plain_delete(self):
        ids = self._ids()
        self.client.milvus.delete(self.name, ids)
        for id_ in ids:
            self.rows.pop(id_, None)
        self.client.count(self.name, consistency_level="Strong")  # an old server dates no delete

    def plain_get(self):
        ids = self._ids()
        rows = self.client.milvus.get(self.name, ids, ["n"], consistency_level="Strong")
        expected = {id_: self.rows[id_][2]["n"] for id_ in ids if id_ in self.rows}
        assert {row["id"]: row["n"] for row in rows} == expected

    def plain_flush(self):
        self.client.milvus.flush(self.target)

    def plain_release(self):
        self.client.milvus.release_collection(self.target)
        self.count()

    def _swapped(self):
        self.target, self.other = self.other, self.target
        self.rows, self.other_rows = self.other_rows, self.rows

    def insert(self):
        ids, partition = self._ids(), self.draw.choice(PARTITIONS)
        if self.rows.keys().isdisjoint(ids):
            self._write(self.client.insert, ids, partition)
        else:
            with pytest.raises(DuplicateIdError):
                self.client.insert(self.name, POINTS[: len(ids)], ids, self._metadata(ids))

    def upsert(self):
        self._write(self.client.upsert, self._ids(), self.draw.choice([None, *PARTITIONS]))

    def update(self):
        ids, key = self._ids()[:2], self.draw.choice(["n", "free"])
        change = partial(self.client.update, self.name, ids, {key: [9] * len(ids)})
        if self.rows.keys() >= set(ids):
            change()
            for id_ in ids:
                self.rows[id_][2][key] = 9
        else:
            with pytest.raises(InvalidInputError):
                change()

    def delete(self):
        ids = self._ids()
        existed = [id_ for id_ in ids if self.rows.pop(id_, None)]
        assert self.client.delete(self.name, ids) == {"delete_count": len(existed)}

    def delete_by_filter(self):
        n = self.draw.randrange(10)
        doomed = [i for i, row in self.rows.items() if row[2]["n"] == n and row[1] == "a"]
        report = self.client.delete(self.name, filter=f"n == {n}", partition_name="a")
        assert report == {"delete_count": len([self.rows.pop(id_) for id_ in doomed])}

    def get(self):
        ids = self._ids()
        self._compare(self.client.get(self.name, ids), [id_ for id_ in ids if id_ in self.rows])

    def count(self):
        scope, ids = self._scope()
        assert self.client.count(self.name, **scope) == len(ids)

    def query_iterator(self):
        scope, ids = self._scope()
        pages = self.client.query_iterator(self.name, 50, **scope)
        self._compare([row for page in pages for row in page], ids)

    def search(self):
        (scope, ids), query, offset = self._scope(), self._query(), self.draw.choice([0, 3])
        distances = self._distances(query, ids)
        distances[0, np.argsort(distances[0])[:offset]] = np.inf
        found = self.client.search(self.name, QUERIES[query], offset=offset, **scope)
        np.testing.assert_allclose(found.distances[0], np.sort(distances[distances < np.inf])[:10])
        assert found.certified.all()
        assert set(found.ids[0]) <= set(ids)

    def search_groups(self):
        (scope, ids), query, nearest = self._scope(), self._query(), {}
        for distance, id_ in sorted(zip(self._distances(query, ids)[0], ids, strict=True)):
            nearest.setdefault(self.rows[id_][2]["n"], distance)
        found = self.client.search(self.name, QUERIES[query], limit=4, group_by_field="n", **scope)
        np.testing.assert_allclose(found.distances[0], list(nearest.values())[:4])
        assert found.certified.all()

    def search_iterator(self):
        (scope, ids), query = self._scope(), self._query()
        pages = list(self.client.search_iterator(self.name, QUERIES[query], 7, limit=30, **scope))
        distances = [hit["distance"] for page in pages for hit in page]
        np.testing.assert_allclose(distances, np.sort(self._distances(query, ids)[0])[:30])
        assert all(page.certified for page in pages)

    def refresh(self):
        ids, query = sorted(self.rows), self._query()
        self.local.refresh()
        assert self.local.ids.tolist() == ids
        assert_brute_force(self.local.search(QUERIES[query]), self._distances(query, ids), 10, ids)

    def flush(self):
        self.client.flush(self.name)

    def reopen(self):
        self.client.close()
        self.client = ManifoldClient(self.uri)
        self.local = self.client.snapshot(self.name)

    def reindex(self):
        admin.reindex(self.client, self.name)

    def _ids(self):
        return self.draw.sample(range(-20, 180), self.draw.choice([1, 1, 2, 8]))

    def _query(self):
        return self.draw.randrange(len(QUERIES))

    def _metadata(self, ids):
        return [
            {"n": (n := self.draw.randrange(10)), "seen": MOMENT + timedelta(days=n)}
            | self.draw.choice([{}, {"free": None}, {"free": n}])
            for _ in ids
        ]

    def _write(self, verb, ids, partition):
        numbers, metadata = self.draw.sample(range(len(POINTS)), len(ids)), self._metadata(ids)
        verb(self.name, POINTS[numbers], ids, metadata, partition_name=partition)
        for id_, number, row in zip(ids, numbers, metadata, strict=True):
            home = partition or self.rows.get(id_, (0, "_default"))[1]
            self.rows[id_] = number, home, row

    def _scope(self):
        """Arguments of a read, and the ids that it covers."""
        text, passes = self.draw.choice(
            [
                ("", lambda row: True),
                ("seen > {when}", lambda row: row["seen"] > MOMENT + timedelta(days=4)),
                ("free != 9", lambda row: row.get("free") not in (None, 9)),
            ]
        )
        homes = self.draw.choice([None, None, ["a"], ["_default", "b"]])
        rows = sorted(self.rows.items())
        ids = [i for i, (_, home, row) in rows if passes(row) and home in (homes or PARTITIONS)]
        params = {"when": MOMENT + timedelta(days=4)}
        return {"filter": text, "filter_params": params, "partition_names": homes}, ids

    def _distances(self, query, ids):
        return DISTANCES[[query]][:, [self.rows[id_][0] for id_ in ids]]

    def _compare(self, found, ids):
        assert [row | {"point": row["point"].tobytes()} for row in found] == [
            {"id": id_, "point": POINTS[self.rows[id_][0]].tobytes()} | self.rows[id_][2]
            for id_ in ids
        ]


def test_a_collection_behaves_as_a_dict(uri, name, request):
    machine, is_local = Machine(uri, name), uri.endswith(".db")
    steps = 100_000 if request.config.getoption("thorough") else 1500 if is_local else 200
    writes = ["insert", "upsert", "upsert", "update", "delete", "delete_by_filter"]
    reads = ["get", "count", "query_iterator", "search", "search_groups", "search_iterator"]
    writes += ["swap_alias", "swap_alias_during_a_write", "plain_delete", "upsert", "upsert"]
    reads += ["plain_get"]
    upkeep = ["flush", "reopen", "reindex", "plain_flush", "plain_release"]
    # A server makes each read after a write wait for its clock, so long runs read more.
    share = 0.03 if steps > 10_000 and not is_local else 0.5
    for step in range(1, steps + 1):
        verbs = writes if machine.draw.random() < share else [*reads, "refresh"]
        turn, rest = divmod(step, min(steps // 10, 500))
        getattr(machine, machine.draw.choice(verbs) if rest else upkeep[turn % len(upkeep)])()
    with machine.client:
        for own, rows in ((machine.target, machine.rows), (machine.other, machine.other_rows)):
            assert admin.verify(machine.client, own)["checked"] == len(rows)
        assert len(machine.rows) + len(machine.other_rows) > 20


def write_until(done, uri, name, worker):
    """Change rows of one's own in every way, and return the number of each one's point."""
    draw, rows = random.Random(worker), {}
    with ManifoldClient(uri) as client:
        for step in count():
            id_, number = 1000 * worker + draw.randrange(30), draw.randrange(len(POINTS))
            if step % 4 == 3:
                client.delete(name, id_)
                rows.pop(id_, None)
            elif step % 4 == 2:
                rows[client.insert(name, POINTS[number])["ids"][0]] = number
            else:
                client.upsert(name, POINTS[number], id_)
                rows[id_] = number
            done.with_name(f"{worker}").touch()
            if done.exists():
                break
    return rows


def test_two_writers_go_on_through_a_reindex_and_a_change_of_index(uri, client, name, tmp_path):
    client.create_collection(name, SPD(n=3))
    client.insert(name, POINTS, range(400))
    expected, done = dict(enumerate(range(400))), tmp_path / "done"
    # Lite belongs to one process.
    processes = partial(ProcessPoolExecutor, mp_context=get_context("spawn"))
    with (ThreadPoolExecutor if uri.endswith(".db") else processes)(2) as pool:
        writers = [pool.submit(write_until, done, uri, name, worker) for worker in (1, 2)]
        try:
            while not all((tmp_path / worker).exists() for worker in "12"):
                assert not wait(writers, 0.05).done
            admin.reindex(client, name)
            admin.set_index(client, name, "HNSW")
        finally:
            done.touch()
        for writer in writers:
            expected |= writer.result()
    rows = client.query(name, consistency_level="Strong")
    assert {row["id"]: row["point"].tobytes() for row in rows} == {
        id_: POINTS[number].tobytes() for id_, number in expected.items()
    }
    assert client.count(name) == len(expected) > 402
