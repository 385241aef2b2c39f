"""The manual's table of privileges, with real roles. test_durability.py runs this.

It has a server of its own, since Milvus 2.3 is sure to know of a grant only after a restart.
"""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from pymilvus import MilvusClient

from manifold_milvus import SPD, AccessDeniedError, ManifoldClient, StoreError, admin
from tests import oracles, server
from tests.spectral import test_without_a_build as ordinary

POINTS, QUERIES = np.split(oracles.covariances(63), [60])
DISTANCES = oracles.spd(QUERIES, POINTS)
MANUAL = Path(__file__).parents[2] / "docs/operations.md"
DATABASE = "lab"


def roles():
    """One for each row of the table, with the privileges of the rows above it."""
    table = MANUAL.read_text().partition("## Privileges")[2].partition("\n## ")[0]
    found, privileges = {}, []
    for word, cell in re.findall(r"^\| (\w+)[^|]* \| (`.*`) \|$", table, re.MULTILINE):
        found[word] = privileges = privileges + re.findall(r"`(\w+)`", cell)
    return found


def create_users(milvus):
    milvus.create_database(DATABASE)
    grants = {role: (privileges, "*") for role, privileges in roles().items()}
    grants["Docs"] = roles()["Search"], "docs"
    for role, (privileges, collection) in grants.items():
        milvus.create_user(role, "password")
        milvus.create_role(role)
        milvus.grant_role(role, role)
        for privilege in privileges:
            kind = "Global" if "Collection" in privilege else "Collection"
            target = "*" if kind == "Global" else collection
            milvus.grant_privilege(role, kind, privilege, target, DATABASE)


def rerank_as_a_reader(root, signed_in):
    """Of collections that pymilvus made. The role "Docs" may read "docs", and nothing else."""
    queries, vectors = ordinary.QUERIES, ordinary.VECTORS
    expected = [ordinary.reranked(ordinary.by_angle(query), vectors)[:10] for query in queries]

    def both_ways(user):
        client = signed_in(user)
        hits = client.milvus.search("docs", queries, limit=64)
        found = client.search("docs", queries, rerank="spectral", consistency_level="Strong")
        given = client.rerank("docs", queries, hits, "spectral", limit=10)
        return found.ids.tolist(), given.ids.tolist()

    ordinary.owners(root, "docs")
    assert root.count("docs", consistency_level="Strong") == len(vectors)
    before = ordinary.stored_state(root.milvus, "docs")
    assert both_ways("Search") == both_ways("Docs") == (expected, expected)
    assert ordinary.stored_state(root.milvus, "docs") == before
    assert sorted(root.milvus.list_collections()) == ["c", "docs"]
    with pytest.raises(AccessDeniedError):
        signed_in("Docs").build_spectral("docs")

    root.build_spectral("docs")
    built = root.search("docs", queries, rerank="spectral").ids.tolist()
    assert both_ways("Search")[0] == built != expected
    assert both_ways("Docs") == (expected, expected)
    with pytest.raises(AccessDeniedError):
        signed_in("Docs").search("docs", queries, rerank="fsr")


def try_roles(port, folder):
    def signed_in(user, password="password"):
        uri = server.uri_of(port, f"{user}:{password}")
        return ManifoldClient(uri, db_name=DATABASE, cache_dir=Path(folder, "caches", user))

    with pytest.raises(StoreError, match="check the token") as refusal:
        signed_in("root", "hunter2")
    assert "hunter2" not in str(refusal.value)

    root = signed_in("root", "Milvus")
    root.create_collection("c", SPD(n=3), POINTS)
    root.create_partition("c", "p")
    root.insert("c", POINTS, range(60), {"n": range(60)})

    client = signed_in("Search")
    oracles.assert_brute_force(client.search("c", QUERIES, output_fields=["*"]), DISTANCES, 10)
    assert client.count("c", "n < 7") == len(client.query("c", "n < 7")) == 7
    assert len(client.snapshot("c")) == 60
    with pytest.raises(AccessDeniedError, match="ShowPartitions"):
        client.count("c", partition_names=["p"])
    root.milvus.release_collection("c")
    with pytest.raises(StoreError, match="privilege Load"):
        client.count("c")

    client = signed_in("Use")
    assert client.describe_collection("c")["count"] == 60
    assert client.count("c", partition_names=["p"]) == 0
    with pytest.raises(AccessDeniedError, match="Insert"):
        client.insert("c", POINTS[0])

    client = signed_in("Write")
    generated = client.insert("c", POINTS[:2])["ids"]
    client.insert("c", POINTS[0], 100, partition_name="p")
    client.update("c", 100, {"n": [100]})
    client.flush("c")
    assert client.delete("c", filter="n == 100") == {"delete_count": 1}
    assert client.delete("c", generated) == {"delete_count": 2}
    with pytest.raises(AccessDeniedError, match="CreateCollection"):
        client.create_collection("d", SPD(n=3))

    client = signed_in("Create")
    client.create_collection("d", SPD(n=3), fields={"n": int})
    client.create_partition("d", "p")
    client.insert("d", POINTS, range(60), {"n": range(60)})
    client.build_spectral("d", rank=4)
    client.drop_partition("d", "p")
    client.drop_collection("d")
    with pytest.raises(AccessDeniedError, match="RenameCollection"):
        admin.reindex(client, "c")

    assert admin.reindex(signed_in("Reindex"), "c")["count"] == 60
    assert root.milvus.list_collections() == ["c"]

    rerank_as_a_reader(root, signed_in)


def main(folder):
    with server.running(folder) as own:
        port = own.listen_port
        create_users(milvus := MilvusClient(server.uri_of(port)))
        milvus.close()
    with server.running(folder, proxy_port=port):
        try_roles(port, folder)


if __name__ == "__main__":
    main(sys.argv[1])
