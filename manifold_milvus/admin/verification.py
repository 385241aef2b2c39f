"""Checking that what is stored is what the points say it should be."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from manifold_milvus.arrays import Id, norms
from manifold_milvus.client import ManifoldClient
from manifold_milvus.errors import SpecError
from manifold_milvus.progress import progress
from manifold_milvus.records.ids import ID
from manifold_milvus.records.projection import Projection
from manifold_milvus.service.spectral import updates
from manifold_milvus.store.catalog import Catalog
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.layout import BUCKETS
from manifold_milvus.store.spectral import EmbeddingTable, SpectralBuild
from manifold_milvus.store.table import Row

Damage = tuple[Id, str]
_REBUILD = "run build-spectral"


def verify(client: ManifoldClient, name: str) -> dict[str, Any]:
    """``ok``, the ``problems`` of the whole collection, and the ``damaged`` rows by id.

    Rows that are written during the check may be reported; run it again to tell.
    """
    try:
        # A new catalog reads the stored spec, not the client's memory of it.
        catalog = Catalog(client.catalog.connection)
        rows, problems, damaged = catalog.run(name, _inspect, consistency_level="Strong")
    except SpecError as error:
        rows, problems, damaged = 0, [str(error)], []
    return {
        "collection": name,
        "ok": not problems and not damaged,
        "checked": rows,
        "problems": problems,
        "damaged": [{"id": id_, "problem": problem} for id_, problem in damaged],
    }


def _inspect(collection: Collection) -> tuple[int, list[str], list[Damage]]:
    build, problems = SpectralBuild.in_service(collection.properties), []
    if build and not all(collection.connection.call("has_collection", t) for t in build.tables):
        build, problems = None, [f"the spectral embeddings are gone; {_REBUILD}"]
    damaged: list[Damage] = []
    seen: set[Id] = set()
    count = collection.count()
    with progress("verifying", count) as advance:
        for rows in checkable_pages(collection):
            found = dict(row_damage(collection, rows))
            seen.update(row[ID] for row in rows)
            if build:
                batch = collection.batch([row for row in rows if row[ID] not in found])
                stale = batch.ids[updates.outdated(collection, build, batch)].tolist()
                found |= dict.fromkeys(stale, f"has no spectral embedding of its point; {_REBUILD}")
            damaged += found.items()
            advance(len(rows))
    if count != len(seen):
        problems.append(
            f"Milvus counts {count} rows for {len(seen)} ids; run reindex to keep one each"
        )
    if build:
        damaged += _embedding_damage(collection, build, seen)
    return len(seen), problems, damaged


def checkable_pages(collection: Collection) -> Iterator[list[Row]]:
    extra = [collection.layout.fields.vector, *([BUCKETS] if collection.spec.hashes else [])]
    return collection.pages(Projection(point=True, keys=None), extra=extra)


def row_damage(collection: Collection, rows: Sequence[Row]) -> Iterator[Damage]:
    layout, adapter = collection.layout, collection.adapter
    packed = layout.packed_points(rows)
    points = collection.manifold.unpack(packed.copy())
    problems = collection.manifold.problems(points)
    for row, problem in problems.items():
        cause = "is unreadable" if np.isnan(packed[row]).all() else problem.partition(";")[0]
        yield rows[row][ID], f"has a point that {cause}; upsert or delete it"

    sound = [row for number, row in enumerate(rows) if number not in problems]
    if not sound:
        return
    vectors = layout.index_vectors(np.delete(points, list(problems), axis=0))
    stored = np.array([row[layout.fields.vector] for row in sound], np.float32)
    own = stored[:, : adapter.dim]
    # Another machine may round each coordinate the other way.
    allowed = 2**-22 * norms(vectors.astype(float)) + adapter.rounding / adapter.unit + 1e-30
    right = norms(own.astype(float) - vectors) <= allowed
    right &= np.isclose(stored, layout.stored_vectors(own), rtol=1e-6, atol=0).all(axis=1)
    if hashes := collection.spec.hashes:
        keys = hashes.buckets(own).tolist()
        right &= [list(row[BUCKETS]) == wanted for row, wanted in zip(sound, keys, strict=True)]
    for number in np.flatnonzero(~right):
        yield sound[number][ID], "has a vector that does not match its point; run reindex"


def _embedding_damage(
    collection: Collection, build: SpectralBuild, ids: set[Id]
) -> Iterator[Damage]:
    table = EmbeddingTable(collection, build)
    for entries in table.pages(table.table.id_pages()):
        # A row of U has at most unit length, and the filter h is at most 1.
        plausible = norms(entries.embeddings.vectors) <= 1.001
        for id_, fine in zip(entries.ids.tolist(), plausible, strict=True):
            if id_ not in ids:
                yield id_, f"is deleted but still has a spectral embedding; {_REBUILD}"
            elif not fine:
                yield id_, f"has a damaged spectral embedding; {_REBUILD}"
