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
    for role, privileges in roles().items():
        milvus.create_user(role, "password")
        milvus.create_role(role)
        milvus.grant_role(role, role)
        for privilege in privileges:
            kind = "Global" if "Collection" in privilege else "Collection"
            milvus.grant_privilege(role, kind, privilege, "*", DATABASE)


def try_roles(port):
    def signed_in(user, password="password"):
        return ManifoldClient(server.uri_of(port, f"{user}:{password}"), db_name=DATABASE)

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


def main(folder):
    with server.running(folder) as own:
        port = own.listen_port
        create_users(milvus := MilvusClient(server.uri_of(port)))
        milvus.close()
    with server.running(folder, proxy_port=port):
        try_roles(port)


if __name__ == "__main__":
    main(sys.argv[1])
