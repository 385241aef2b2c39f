"""Generated untidy collections against their model. ``--thorough`` draws for half an hour each."""

import json
import time
from dataclasses import replace
from itertools import count

import pytest
from pymilvus.grpc_gen import milvus_pb2 as pb

from manifold_milvus import ManifoldClient
from manifold_milvus.admin.checking.comparisons import drop_scratch, try_draw
from manifold_milvus.admin.checking.model import WrongAnswerError
from manifold_milvus.engine import Capabilities
from manifold_milvus.store.rows import StoredRows

NEWER = ["2.4.23", "2.5.13", "2.6.12", "3.0.5"]


def draw(client, name, seed):
    try:
        print(seed, try_draw(client, name, seed))
    finally:
        drop_scratch(client, name)
        drop_scratch(client, f"{name}_copy")


def as_newer(client, version):
    """Have a client of Milvus 2.3.5 spell its requests as it does for ``version``.

    Newer servers put an upserted row into the partition of its key, and 2.3.5 does that only for
    an inserted one. So here an upsert is a delete and an insert, which a reindex could separate.
    """
    engine, stub = client.catalog.engine, client.milvus._handler._stub
    dialect = Capabilities.of(version).dialect
    engine._capabilities = replace(engine._capabilities, dialect=dialect, renames_safely=False)

    def upsert(request, *arguments, **options):
        keys = next(column for column in request.fields_data if column.field_name == "id").scalars
        ids = json.dumps([*keys.long_data.data, *keys.string_data.data])
        deletion = pb.DeleteRequest(collection_name=request.collection_name, expr=f"id in {ids}")
        stub.Delete(deletion, *arguments, **options)
        names = ("collection_name", "partition_name", "fields_data", "num_rows")
        insertion = pb.InsertRequest(**{name: getattr(request, name) for name in names})
        return stub.Insert(insertion, *arguments, **options)

    upsert.future = lambda *arguments, **options: Done(upsert(*arguments, **options))
    stub.Upsert = upsert


class Done:
    def __init__(self, reply):
        self.result = lambda: reply


def with_short_replies(client):
    """So that a few thousand rows take many pages, and proofs end in scans."""
    engine = client.catalog.engine
    engine._capabilities = replace(engine._capabilities, most_hits=256)


@pytest.mark.parametrize("seed", range(100, 116))
def test_on_lite(lite, seed):
    draw(lite, "c", seed)


class TestOnTheServer:
    @pytest.fixture
    def uri(self, server_uri):
        return server_uri

    @pytest.mark.parametrize("seed", [4, 15])
    def test_as_it_is(self, client, name, seed):
        draw(client, name, seed)

    @pytest.mark.parametrize("seed", [5])
    def test_with_short_replies(self, client, name, seed):
        with_short_replies(client)
        draw(client, name, seed)

    @pytest.mark.parametrize(("version", "seed"), list(zip(NEWER, [3, 9, 21, 22], strict=True)))
    def test_with_the_requests_of_newer_versions(self, client, name, version, seed):
        as_newer(client, version)
        draw(client, name, seed)


def test_a_draw_notices_a_row_that_is_hidden_and_names_its_seed(lite, monkeypatch):
    nearest = StoredRows.nearest

    def without_the_best(rows, *arguments):
        slots, costs = nearest(rows, *arguments)
        return slots[:, 1:], costs[:, 1:]

    monkeypatch.setattr(StoredRows, "nearest", without_the_best)
    with pytest.raises(WrongAnswerError) as failure:
        draw(lite, "c", 6)
    assert failure.value.__notes__ == ["at search, with seed 6"]


def test_at_length(request, uri, name):
    if not request.config.getoption("--thorough"):
        pytest.skip("it needs --thorough")
    deadline, seeds = time.monotonic() + 1800, count(10_000)
    while time.monotonic() < deadline:
        with ManifoldClient(uri) as client:
            seed = next(seeds)
            if seed % 3 == 0 and not uri.endswith(".db"):
                as_newer(client, NEWER[seed // 6 % len(NEWER)])
            if seed % 5 == 0:
                with_short_replies(client)
            draw(client, name, seed)
