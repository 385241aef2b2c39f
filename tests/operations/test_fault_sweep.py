"""Each request of each operation fails in turn, and the invariants hold after each.

A fault is a refusal, a reply that is lost after the request took effect, or a kill: the request
takes effect and no later one is made. On Lite a kill then opens a copy of the files, which is all
that a dead process leaves. ``test_durability.py`` kills real processes.
"""

import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
import pytest

from manifold_milvus import SPD, ManifoldClient, ManifoldMilvusError, admin
from manifold_milvus.engine import Capabilities
from manifold_milvus.errors import RefusedError, UnreachableError
from tests import faults, oracles

POINTS, QUERIES = np.split(oracles.covariances(83), [80])
START = {id_: id_ for id_ in range(40)}
POLLS = {"GetLoadState"}


class Killed(BaseException):
    pass


@dataclass
class Operation:
    """``after`` maps each id to the number of its point, once ``run`` has returned."""

    run: object
    after: dict


def import_more(client, name, folder):
    np.savez(folder / "more.npz", points=POINTS[40:50], ids=range(40, 50))
    admin.import_files(client, name, [folder / "more.npz"])


OPERATIONS = {
    "insert": Operation(
        lambda c, name, _: c.insert(name, POINTS[40:50], range(40, 50)),
        {id_: id_ for id_ in range(50)},
    ),
    "upsert": Operation(
        lambda c, name, _: c.upsert(name, POINTS[60:70], range(35, 45), partition_name="p"),
        START | {id_: id_ + 25 for id_ in range(35, 45)},
    ),
    "update": Operation(lambda c, name, _: c.update(name, [1, 2], {"note": ["a", "b"]}), START),
    "delete": Operation(
        lambda c, name, _: c.delete(name, filter="id >= 30"), {id_: id_ for id_ in range(30)}
    ),
    "flush": Operation(lambda c, name, _: c.flush(name), START),
    "import": Operation(import_more, {id_: id_ for id_ in range(50)}),
    "reindex": Operation(lambda c, name, _: admin.reindex(c, name), START),
    "build": Operation(lambda c, name, _: c.build_spectral(name, rank=4), START),
}


class Fault:
    """A hook that strikes the request with this ``number`` among those that ``counts``."""

    def __init__(self, kind, number, counts):
        self.kind, self.left, self.counts, self.struck = kind, number, counts, None

    def __call__(self, verb, send):
        if self.struck and self.kind == "kill":
            raise Killed
        self.left -= self.counts(verb)
        if self.left >= 0 or self.struck:
            return send()
        self.struck = verb
        if self.kind == "refusal":
            raise RefusedError(verb, "injected", 1)
        with suppress(RefusedError):
            send()
        raise Killed if self.kind == "kill" else UnreachableError("injected")


def held(client, name):
    """Each id with the number of its point, after checking that all reads agree."""
    numbers = {point.tobytes(): number for number, point in enumerate(POINTS)}
    rows = client.query(name, consistency_level="Strong")
    found = {row["id"]: numbers[row["point"].tobytes()] for row in rows}
    assert client.count(name) == len(found)
    distances = oracles.spd(QUERIES, POINTS[list(found.values())])
    oracles.assert_brute_force(client.search(name, QUERIES), distances, 10, list(found))
    return found


def restore(client, name, found):
    if extra := found.keys() - START.keys():
        client.delete(name, extra)
    client.upsert(name, POINTS[:40], range(40), partition_name="_default")


@pytest.mark.parametrize("kind", ["refusal", "lost reply", "kill"])
@pytest.mark.parametrize("operation", OPERATIONS)
def test_no_fault_loses_or_doubles_a_row(
    uri, name, tmp_path, monkeypatch, request, operation, kind
):
    real = Capabilities.of
    monkeypatch.setattr(Capabilities, "of", lambda text: replace(real(text), patience_seconds=1))
    run, after, is_local = *vars(OPERATIONS[operation]).values(), uri.endswith(".db")
    is_slow = operation in ("reindex", "build")
    is_thorough = is_local or request.config.getoption("thorough")
    if is_slow and not is_thorough and kind != "kill":
        pytest.skip("each new collection takes the server seconds; pass --thorough")

    def counts(verb):
        # A kill after a read leaves what the change before it left.
        return verb not in (faults.READS if kind == "kill" else POLLS)

    with ManifoldClient(uri) as client:
        client.create_collection(name, SPD(n=3), POINTS)
        client.create_partition(name, "p")
        client.milvus.create_alias(name, alias := f"{name}_alias")
        restore(client, name, {})
    for number in count():
        fault, is_acknowledged = Fault(kind, number, counts), False
        with ManifoldClient(uri) as client:
            with faults.intercepted(fault), suppress(ManifoldMilvusError, Killed):
                run(client, name, tmp_path)
                is_acknowledged = True
            if is_local and kind == "kill":
                uri = shutil.copytree(uri, tmp_path / f"{number}.db")
        with ManifoldClient(uri) as client:
            found = held(client, alias)
            assert found == after or not is_acknowledged, fault.struck
            for id_ in START | after:
                assert found.get(id_) in (START.get(id_), after.get(id_)), fault.struck
            restore(client, name, found)
            if not fault.struck:
                assert is_acknowledged
                assert number
                assert admin.verify(client, name)["ok"]
                client.drop_collection(name)
                assert not is_local or client.milvus.list_collections() == []
                return
