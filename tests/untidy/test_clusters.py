"""What only a cluster, or a newer server, does. All of it is simulated."""

from itertools import count

import numpy as np
import pytest

from manifold_milvus import Euclidean, ManifoldClient, StoreError, admin
from manifold_milvus.store.collection import Collection
from tests import plain, proxy

POINTS = np.random.default_rng(0).normal(size=(60, 4))
schema = proxy.schema_pb2


def lag(server, phase):
    """Every other query goes to a replica that lacks the ids below 10, unless it waits for them."""
    answer, turns, written_at = server.Query, count(phase), server._written_at["c"][0]

    def query(request):
        is_strong = request.consistency_level == proxy.common_pb2.Strong
        waits = is_strong or request.guarantee_timestamp >= written_at
        if next(turns) % 2 and not waits:
            request.expr = f"({request.expr or 'id >= 0'}) and id >= 10"
        return answer(request)

    server.Query = query


def fill(client):
    client.create_collection("c", Euclidean(n=4))
    client.insert("c", POINTS[10:], range(10, 60))
    client.insert("c", POINTS[:10], range(10))


@pytest.mark.parametrize("phase", [0, 1])
@pytest.mark.parametrize("version", ["v2.4.23", "2.6.22"])
class TestALaggingReplica:
    def test_hides_no_own_write(self, simulated, version, phase):
        server, client = simulated(version)
        fill(client)
        lag(server, phase)
        for limit in (None, 5):
            found = client.query("c", output_fields=["id"], limit=limit)
            assert [row["id"] for row in found] == list(range(60))[:limit]

    def test_shortens_no_export(self, simulated, version, phase, tmp_path, monkeypatch):
        monkeypatch.setattr(Collection, "rows_per_page", 4)
        server, client = simulated(version)
        with ManifoldClient(server.uri.replace("127.0.0.1", "localhost")) as another_process:
            fill(another_process)
        lag(server, phase)
        assert admin.export_collection(client, "c", tmp_path / "c.npz")["count"] == 60


@pytest.mark.parametrize("spoilt_fields", [1, 3], ids=["listing", "reading"])
def test_an_export_that_is_short_fails(simulated, tmp_path, spoilt_fields):
    server, client = simulated("2.6.22")
    fill(client)
    answer = server.Query

    def query(request):
        if len(request.output_fields) >= spoilt_fields and "count(*)" not in request.output_fields:
            request.expr = f"({request.expr or 'id >= 0'}) and id != 7"
        return answer(request)

    server.Query = query
    with pytest.raises(StoreError, match="1 rows that it"):
        admin.export_collection(client, "c", tmp_path / "c.npz")
    assert not (tmp_path / "c.npz").exists()


def test_an_expired_row_on_an_ordered_page_is_not_returned(simulated):
    """On Milvus 3.0, a request without a timestamp may take no row for expired."""
    server, client = simulated("3.0.5")
    fill(client)
    answer = server.Query

    def query(request):
        if "iterator" not in proxy._params(request.query_params):
            request.expr = f"({request.expr or 'id >= 0'}) and id != 1"
        return answer(request)

    server.Query = query
    assert [row["id"] for row in client.query("c", "", ["id"], limit=3)] == [0, 2, 3]


def test_a_search_that_may_be_partial_is_not_certified(simulated):
    """With a node down, Milvus 2.6 can be set to search the others. It refuses a query even so."""
    server, client = simulated("2.6.22")
    fill(client)
    answer = server.Search

    def refuse(request):
        raise proxy.RefusalError(503, "channel not available")

    server.Search = lambda request: setattr(request, "dsl", "id >= 30") or answer(request)
    server.Query = refuse
    with pytest.raises(StoreError, match="channel not available"):
        client.search("c", POINTS[0])


def test_fields_that_are_not_loaded_are_left_out_of_all_fields(simulated):
    server, client = simulated("v2.5.14")
    plain.create(client.milvus, "c", 4, title=8, body=8)
    plain.insert(client.milvus, "c", POINTS, title=["t"] * 60, body=["b"] * 60)
    client.attach("c")

    def partly_loaded(answer):
        def read(request):
            if "body" in request.output_fields:
                raise proxy.RefusalError(proxy.BAD_PARAMETER, "field body is not loaded")
            if "*" in request.output_fields:
                request.output_fields[:] = ["id", "vector", "title"]
            return answer(request)

        return read

    server.Search, server.Query = map(partly_loaded, (server.Search, server.Query))
    assert set(client.get("c", [3, 99])[0]) == {"id", "point", "title"}
    assert client.search("c", POINTS[0], output_fields=["*"])[0][0]["entity"]["title"] == "t"
    assert len(client.snapshot("c")) == 60
    with pytest.raises(StoreError, match="body is not loaded"):
        client.get("c", 3, ["body"])


def test_an_array_of_structs_is_a_list_of_dicts(simulated):
    server, client = simulated("2.6.22")
    plain.create(client.milvus, "c", 4)
    plain.insert(client.milvus, "c", POINTS)
    describe, answer = server.DescribeCollection, server.Query

    def with_the_field(request):
        reply = describe(request)
        clips = reply.schema.struct_array_fields.add(name="clips", fieldID=200)
        member = clips.fields.add(name="n", data_type=schema.Array, element_type=schema.Int64)
        member.type_params.add(key="max_capacity", value="8")
        return reply

    def with_its_values(request):
        reply = answer(request)
        if "*" in request.output_fields:
            (keys,) = (column for column in reply.fields_data if column.field_name == "id")
            clips = reply.fields_data.add(field_name="clips", type=schema.ArrayOfStruct)
            lists = clips.struct_arrays.fields.add(field_name="n", type=schema.Array).scalars
            lists.array_data.element_type = schema.Int64
            for id_ in keys.scalars.long_data.data:
                lists.array_data.data.add().long_data.data.extend(range(id_))
        return reply

    server.DescribeCollection, server.Query = with_the_field, with_its_values
    client.attach("c")
    assert [row["clips"] for row in client.get("c", [2, 0])] == [[{"n": 0}, {"n": 1}], []]
