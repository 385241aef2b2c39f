"""Each request that we put together ourselves is the one that pymilvus sends.

Both are recorded on their way into gRPC, with their metadata. ``DIFFERENCES`` lists all that may
differ, beside the spelling of a filter, in which pymilvus does not escape text ids.
``.ci/frameworks`` runs this again with the oldest pymilvus that is supported.
"""

import json
import math
import uuid
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from google.protobuf.json_format import MessageToDict
from pymilvus import DataType, MilvusClient

from manifold_milvus import ManifoldClient
from manifold_milvus.engine import Scope, VectorQuery, sessions
from manifold_milvus.engine import server as server_engine
from manifold_milvus.filters.tree import Compare, Key
from manifold_milvus.schema import METADATA, objects
from tests import plain, proxy

DIFFERENCES = {
    "collection_id": "pymilvus sends it only from iterators; it keeps any read to one collection",
    "schema_timestamp": "each change of a property would make a server refuse the write",
    "an old session": "it is read as Bounded, since a wait for old writes puts no limit on the lag",
    "a page: level": "pymilvus's iterator drops the level, and reads at the collection's own",
    "a page: reduce_stop_for_best": "a count follows each page, so it may as well be full",
}
LEVELS = ["Strong", "Session", "Bounded", "Eventually"]
VECTORS = np.random.default_rng(0).normal(size=(30, 4)).astype("f4")
ROWS = [
    {"id": 2 * n, "v": vector.tolist(), "name": f"é{n}", "tags": [n, 1], "free": {"x": n}}
    for n, vector in enumerate(VECTORS)
]


class Recorder:
    """Stands in for the stub of a ``MilvusClient``."""

    def __init__(self, stub):
        self.stub, self.requests, self.replies = stub, [], []

    def __getattr__(self, verb):
        method = getattr(self.stub, verb)
        if verb not in ("Search", "Query", "Insert", "Upsert", "Delete"):
            return method

        def send(request, timeout=None, metadata=None, form=method):
            self.requests.append(as_dict(verb, request, metadata))
            self.replies.append(form(request, timeout, metadata))
            return self.replies[-1]

        send.future = lambda *arguments, **options: send(*arguments, **options, form=method.future)
        return send


def as_dict(verb, request, metadata):
    found = MessageToDict(request, preserving_proto_field_name=True)
    for pair in found.pop("search_params", []) + found.pop("query_params", []):
        found[pair["key"]] = json.loads(pair["value"]) if pair["key"] == "params" else pair["value"]
    headers = dict(metadata)
    assert headers.pop("client-request-unixmsec").isdecimal()
    return found | {"verb": verb, "metadata": headers}


@contextmanager
def recorded(milvus):
    handler = milvus._handler
    handler._stub = recorder = Recorder(handler._stub)
    try:
        yield recorder
    finally:
        handler._stub = recorder.stub


def without(request, *keys):
    return {key: value for key, value in request.items() if key not in keys}


class Pair:
    """Our engine and pymilvus, on one connection and one collection."""

    def __init__(self, client, name):
        self.milvus, self.engine, self.name = client.milvus, client.catalog.engine, name
        schema = MilvusClient.create_schema(enable_dynamic_field=True)
        schema.add_field("id", DataType.INT64, is_primary=True)
        schema.add_field("v", DataType.FLOAT_VECTOR, dim=4)
        schema.add_field("name", DataType.VARCHAR, max_length=20)
        schema.add_field("tags", DataType.ARRAY, element_type=DataType.INT64, max_capacity=2)
        indexes = MilvusClient.prepare_index_params()
        indexes.add_index("v", "HNSW", metric_type="L2", params={"M": 8, "efConstruction": 32})
        self.milvus.create_collection(name, schema=schema, index_params=indexes)
        self.milvus.insert(name, ROWS)
        self.milvus.query(name, "id == 0", consistency_level="Strong")
        self.collection = self.engine.describe(name)
        self.scope = Scope(self.collection, Compare(Key("name"), ">", "a"), ("_default",))

    def compare(self, ours, theirs, *differences):
        assert DIFFERENCES.keys() >= set(differences)
        with recorded(self.milvus) as recorder:
            theirs()
            ours()
        expected, sent = recorder.requests
        assert without(sent, *differences) == without(expected, *differences)
        return sent


@pytest.fixture(params=["server", "v2.5.14", "3.0.5", "milvus_lite-3.2.2"])
def pair(request, simulated, monkeypatch):
    # However slow the machine is, the rows count as just written.
    monkeypatch.setattr(sessions, "_SESSION_SECONDS", math.inf)
    if request.param != "server":
        yield Pair(simulated(request.param)[1], "c")
        return
    with ManifoldClient(request.getfixturevalue("server_uri")) as client:
        name = f"test_{uuid.uuid4().hex}"
        yield Pair(client, name)
        client.milvus.drop_collection(name)


def test_reads(pair):
    milvus, name, (index,) = pair.milvus, pair.name, pair.engine.indexes(pair.name)
    query = VectorQuery(index, VECTORS[:3], 5, {"ef": 64}, ["name"])
    search_params = {"metric_type": "L2", "params": {"ef": 64}}
    for level in LEVELS:
        engine = pair.engine.using(None, level)
        options = {"consistency_level": level, "partition_names": ["_default"]}
        search = partial(milvus.search, name, VECTORS[:3], 'name > "a"', 5, ["name"], search_params)
        sent = pair.compare(
            partial(engine.search, pair.scope, query),
            partial(search, anns_field="v", **options),
            "collection_id",
        )
        assert sent.get("collection_id", "0") == str(pair.collection.id)
        whole = Scope(pair.collection, partitions=("_default",))
        for ids in ([4], [4, 2, 40]):
            pair.compare(
                partial(engine.fetch, whole, np.array(ids), ["v"]),
                partial(milvus.get, name, ids, ["id", "v"], **options),
                "collection_id",
            )
        pair.compare(
            partial(engine.count, pair.scope),
            partial(milvus.query, name, 'name > "a"', ["count(*)"], **options),
            "collection_id",
        )


def test_the_second_opinion_on_an_empty_reply(pair):
    options = {"consistency_level": "Eventually", "partition_names": ["_default"]}
    with recorded(pair.milvus) as recorder:
        pair.milvus.query(pair.name, "id in []", ["id"], **options)
        pair.engine.fetch(pair.scope, np.array([99]))
    expected, _, sent = recorder.requests
    assert without(sent, "collection_id") == without(expected, "collection_id")


def test_an_old_session_is_read_as_bounded(pair, monkeypatch):
    monkeypatch.setattr(sessions, "_SESSION_SECONDS", -1)
    options = {"consistency_level": "Bounded", "partition_names": ["_default"]}
    pair.compare(
        partial(pair.engine.using(None, "Session").count, pair.scope),
        partial(pair.milvus.query, pair.name, 'name > "a"', ["count(*)"], **options),
        "collection_id",
    )


def test_writes(pair):
    milvus, engine, name, collection = pair.milvus, pair.engine, pair.name, pair.collection
    rows = [row | {"id": -row["id"] - 1} for row in ROWS]
    columns = {
        key: collection.by_name[key].column([row[key] for row in rows])
        for key in ("tags", "name", "v", "id")
    }
    columns[METADATA] = objects([{"free": row["free"]} for row in rows])
    # Lite's insert is what replaces a row whole.
    upsert = milvus.insert if "Lite" in engine.capabilities.name else milvus.upsert
    for new, theirs in ((True, milvus.insert), (False, upsert)):
        pair.compare(
            partial(engine.put, collection, columns, new=new),
            partial(theirs, name, rows),
            "schema_timestamp",
        )
    for ids in ([4], [6, 8]):
        pair.compare(
            partial(engine.delete, Scope(collection), np.array(ids)),
            partial(milvus.delete, name, ids),
        )
    pair.compare(
        partial(engine.delete, pair.scope, np.array([10])),
        partial(milvus.delete, name, filter='(id in [10]) and (name > "a")'),
    )


@pytest.mark.parametrize("level", LEVELS)
def test_every_request_of_a_scan(pair, monkeypatch, level):
    if "Lite" in pair.engine.capabilities.name:
        pytest.skip("Lite is scanned by one plain query")
    monkeypatch.setattr(server_engine.ServerEngine, "_rows_per_reply", lambda *_: 11)
    options = {"consistency_level": level, "partition_names": ["_default"]}
    if level == "Strong":  # all of them wait for one time of the server's
        options["consistency_level"] = "Session"
    with recorded(pair.milvus) as theirs:
        pair.milvus.query(pair.name, 'name > "a"', ["count(*)"], **options)
        pair.milvus.query(pair.name, 'name > "a"', ["id", "name"], limit=11, **options)
        pair.milvus.query_iterator(pair.name, 8, -1, 'name > "a"', ["id", "name"], **options).next()
    with recorded(pair.milvus) as ours:
        found = pair.engine.using(None, level).scan(pair.scope, ["name"])
    assert found["id"].tolist() == [row["id"] for row in ROWS]

    count, rest, _, page = theirs.requests
    *counts_and_pages, last = ours.requests
    pages = [request for request in counts_and_pages if "iterator" in request]
    assert len(pages) >= 3
    varying = ["expr", "collection_id", *["guarantee_timestamp"] * (level == "Strong")]
    assert without(last, *varying) == without(rest, *varying)
    for request in counts_and_pages:
        if request not in pages:
            assert without(request, *varying) == without(count, *varying)
    for request in pages:
        # A server reads a page as of its timestamp, which must then be a real one.
        is_dated = level in ("Strong", "Session")
        timestamp = last["guarantee_timestamp"] if is_dated else None
        assert request.get("guarantee_timestamp") == timestamp
        levels = ["consistency_level", "use_default_consistency", "guarantee_timestamp"]
        differences = ["expr", *levels, "reduce_stop_for_best"]
        assert without(request, *differences) == without(page, *differences)


def test_a_query_of_short_texts_takes_a_count_and_one_reply(simulated):
    server, client = simulated("2.6.22")
    plain.create(client.milvus, "c", 4, text=65_535)
    plain.insert(client.milvus, "c", np.tile(VECTORS, (40, 1)), text=["short"] * 1200)
    client.get("c", 0, ["text"])
    server.requests.clear()
    assert [row["id"] for row in client.query("c", "id >= 0", ["text"])] == list(range(1200))
    assert len(server.requests["Query"]) == 2


def test_requests_are_sized_by_what_replies_hold_and_halved_if_too_large(simulated):
    server, client = simulated("2.6.22")
    plain.create(client.milvus, "c", 4, index_type="HNSW", text=65_535)
    texts = ["short"] * 20 + ["long" * 5000] * 10
    plain.insert(client.milvus, "c", VECTORS, text=texts)
    queries = np.tile(VECTORS, (10, 1))
    client.search("c", queries[0], "id < 20", output_fields=["text"])
    client.get("c", 0, ["text"])
    server.requests.clear()
    client.search("c", queries, "id < 20", output_fields=["text"])
    assert len(server.requests["Search"]) == 1

    def limited(answer):
        def read(request):
            if (reply := answer(request)).ByteSize() > 150_000:
                raise proxy.RefusalError(65535, "results exceed the maxOutputSize Limit 150000")
            return reply

        return read

    server.Search, server.Query = map(limited, (server.Search, server.Query))
    assert [row["text"] for row in client.query("c", "id >= 0", ["text"])] == texts
    found = client.search("c", VECTORS, limit=1, output_fields=["text"])
    assert [hits[0]["entity"]["text"] for hits in found] == texts
    assert [row["text"] for row in client.get("c", range(30), ["text"])] == texts
