"""Checking that what is stored is what the points say it should be."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from manifold_milvus.arrays import Array, Id, norms
from manifold_milvus.client import ManifoldClient
from manifold_milvus.engine import Scope
from manifold_milvus.errors import DamagedDataError, SpecError, StaleError
from manifold_milvus.reports import Verification
from manifold_milvus.schema import Columns
from manifold_milvus.search.ids import ID, LARGEST_ID
from manifold_milvus.store import builds
from manifold_milvus.store.collection import WHOLE_ROWS, Collection
from manifold_milvus.store.layout import BUCKETS, PARTITION

Damage = tuple[Id, str]
_MOST_NAMED_KEYS = 1000


def verify(client: ManifoldClient, name: str) -> Verification:
    """Recompute every vector, look for repeated keys, and check the spec and the spectral build.

    Rows that are written during the check may be reported; run it again to tell.
    """
    try:
        catalog = client.catalog.afresh()
        rows, problems, damaged = catalog.run(name, _inspect, consistency_level="Strong")
    except (SpecError, DamagedDataError) as error:
        rows, problems, damaged = 0, [str(error)], []
    return {
        "collection": name,
        "ok": not problems and not damaged,
        "checked": rows,
        "problems": problems,
        "damaged": [{"id": id_, "problem": problem} for id_, problem in damaged],
    }


def _inspect(collection: Collection) -> tuple[int, list[str], list[Damage]]:
    collection = collection.caught_up()
    problems, damaged = list[str](), list[Damage]()
    try:
        builds.check(collection)
    except (DamagedDataError, StaleError) as error:
        problems.append(str(error))
    ids = collection.ids()
    if collection.count() != len(ids) and (count := collection.count_among(ids)) > len(ids):
        remedy = "upsert each through pymilvus" if collection.is_attached else "run reindex"
        problems.append(f"Milvus counts {count} rows for {len(ids)} ids; {remedy} to keep one")
        repeated = islice(_repeated(collection, ids, count), _MOST_NAMED_KEYS)
        damaged += [(id_, f"is stored {copies} times") for id_, copies in repeated]
    if collection.is_attached:  # nothing else of it is ours
        return len(ids), problems, damaged

    problems += collection.strays()
    checked, homes = 0, set[str]()
    for rows in checkable_pages(collection, ids):
        damaged += row_damage(collection, rows)
        homes.update(rows[PARTITION])
        checked += len(rows[ID])
    problems += [
        f"rows are left of the dropped partition {name!r}; create it, and drop it with this library"
        for name in sorted(homes - set(collection.reopened().partitions))
    ]
    return checked, problems, damaged


def _repeated(collection: Collection, ids: Array, count: int) -> Iterator[tuple[Id, int]]:
    """Each id that has several of these ``count`` rows. Only a count shows that, so by halving."""
    if count <= len(ids):
        return
    if len(ids) == 1:
        yield ids.item(), count
        return
    lower, upper = np.array_split(ids, 2)
    lower_count = collection.count_among(lower)
    yield from _repeated(collection, lower, lower_count)
    yield from _repeated(collection, upper, count - lower_count)


def checkable_pages(
    collection: Collection, ids: Array, scope: Scope | None = None
) -> Iterator[Columns]:
    buckets = [BUCKETS] if collection.spec.hashes else []
    extra = [collection.layout.fields.vector, PARTITION, *buckets]
    return collection.pages(WHOLE_ROWS, scope, extra, ids, "verifying")


def row_damage(collection: Collection, rows: Columns) -> Iterator[Damage]:
    layout, adapter, ids = collection.layout, collection.adapter, rows[ID].tolist()
    packed = layout.packed_points(rows)
    points = collection.manifold.unpack(packed.copy())
    problems = collection.manifold.problems(points)
    for row, problem in problems.items():
        cause = "is unreadable" if np.isnan(packed[row]).all() else problem.partition(";")[0]
        yield ids[row], f"has a point that {cause}; upsert or delete it"

    # A server cannot return the vector of the largest id.
    is_unknown = np.isnan(rows[layout.fields.vector]).all(axis=1) & (rows[ID] == LARGEST_ID)
    sound = np.setdiff1d(np.flatnonzero(~is_unknown), list(problems))
    if not len(sound):
        return
    vectors, stored = layout.index_vectors(points[sound]), rows[layout.fields.vector][sound]
    own = stored[:, : adapter.dim]
    # Another machine may round each coordinate the other way.
    allowed = 2**-22 * norms(vectors.astype(float)) + adapter.rounding / adapter.unit + 1e-30
    right = norms(own.astype(float) - vectors) <= allowed
    right &= np.isclose(stored, layout.stored_vectors(own), rtol=1e-6, atol=0).all(axis=1)
    if hashes := collection.spec.hashes:
        pairs = zip(hashes.buckets(own).tolist(), rows[BUCKETS][sound], strict=True)
        right &= [computed == held for computed, held in pairs]
    for row in sound[~right]:
        yield ids[row], "has a vector that does not match its point; run reindex"
