"""Keeping the embeddings in step with rows that are written after the build."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from scipy import sparse

from manifold_milvus.arrays import Array, Id, spans
from manifold_milvus.errors import PartialWriteError, StoreError
from manifold_milvus.progress import progress
from manifold_milvus.records.batch import Batch
from manifold_milvus.records.projection import Projection
from manifold_milvus.search.neighbours import Neighbours, ranks_within
from manifold_milvus.search.source import Request
from manifold_milvus.service import geodesic
from manifold_milvus.service.spectral import items
from manifold_milvus.spectral.embeddings import closeness
from manifold_milvus.store.candidates import StoredRows
from manifold_milvus.store.collection import WHOLE_ROWS, Collection
from manifold_milvus.store.spectral import EmbeddingTable, Entries, SpectralBuild, State, digests
from manifold_milvus.store.writer import Writer, writing

_DONORS = 3
_PAGE_ROWS = 2048


@contextmanager
def embedding(writer: Writer, batch: Batch, *, points_changed: bool = True) -> Iterator[None]:
    """Around a write: embed its rows first, while their neighbours all have embeddings."""
    before = SpectralBuild.in_service(writer.collection.properties)
    if before and not points_changed and not before.group_by:
        yield
        return
    pages = writer.apply(lambda current: list(_embed(current, before, batch))) if before else []
    yield
    try:
        build = SpectralBuild.in_service(writer.collection.properties)
        if build and build == before:
            try:
                writer.apply(lambda current: _store(current, before, pages))
            except StoreError:
                writer.collection = writer.collection.reopened()
                if (build := SpectralBuild.in_service(writer.collection.properties)) == before:
                    raise
            if not writer.collection.is_recent:
                writer.collection = writer.collection.reopened()
            build = SpectralBuild.in_service(writer.collection.properties)
        if build and build != before:  # a rebuild took over during the write
            _replace(writer.collection, build, batch)
    except StoreError as error:
        raise PartialWriteError(
            f"no spectral embeddings: {error}", batch.ids.tolist(), []
        ) from error


def remove(collection: Collection, build: SpectralBuild | None, ids: Sequence[Id]) -> None:
    if build and ids:
        table = EmbeddingTable(collection, build)
        touched = set(table.column(ids, "item").values()) if build.group_by else set()
        table.delete(ids)
        items.repool(collection, build, touched)


def outdated(collection: Collection, build: SpectralBuild, batch: Batch) -> Array:
    """Which of these stored rows have no embedding, or that of another point or item."""
    table = EmbeddingTable(collection, build)
    ids = batch.ids.tolist()
    known = table.column(ids, "digest")
    fingerprints = digests(collection.manifold.pack(batch.points)).tolist()
    stale = np.array(
        [known.get(id_) != digest for id_, digest in zip(ids, fingerprints, strict=True)], bool
    )
    if build.group_by:
        held = table.column(ids, "item")
        stale |= items.item_keys(build.group_by, batch.ids, batch.metadata) != [
            held.get(i) for i in ids
        ]
    return stale


def catch_up(collection: Collection, build: SpectralBuild) -> None:
    """Embed the rows that were written, and forget those that were deleted, during a build."""
    latest = collection.strongly()
    table = EmbeddingTable(collection, build)
    gone = set(table.ids().tolist())
    with progress("catching up", build.rows) as advance:
        for rows in latest.pages(Projection(point=True, keys=None if build.group_by else ())):
            batch = collection.layout.batch(rows)
            gone.difference_update(batch.ids.tolist())
            if (stale := outdated(collection, build, batch)).any():
                with writing(collection):  # read again, as a writer may just have had its turn
                    current = latest.fetch(batch.ids[stale], WHOLE_ROWS)
                    _replace(collection, build, collection.layout.batch(current))
            advance(len(rows))
    remove(collection, build, sorted(gone - set(latest.existing(collection.as_ids(gone)).tolist())))


def _replace(collection: Collection, build: SpectralBuild, batch: Batch) -> None:
    """Embed rows that are stored already, without letting them lean on their own old entries."""
    remove(collection, build, batch.ids.tolist())
    _store(collection, build, list(_embed(collection, build, batch)))


def _store(collection: Collection, build: SpectralBuild, pages: Sequence[Entries]) -> None:
    table = EmbeddingTable(collection, build)
    touched: set[Id] = set()
    for entries in pages:
        if build.group_by:
            touched.update(entries.items, table.column(entries.ids.tolist(), "item").values())
        table.put(entries)
    table.flush_if_due(sum(len(entries.ids) for entries in pages))
    items.repool(collection, build, touched)


def _embed(collection: Collection, build: SpectralBuild, batch: Batch) -> Iterator[Entries]:
    table = EmbeddingTable(collection, build)
    keys = items.item_keys(build.group_by, batch.ids, batch.metadata)
    with progress("embedding", len(batch)) as advance:
        for page in spans(len(batch), _PAGE_ROWS):
            points = collection.manifold.canonical(batch.points[page])
            found = geodesic.nearest(
                StoredRows(collection, collection.scope()), points, Request(build.neighbours)
            )
            donors = table.get(list(set(found.ids.tolist())))
            found = found.with_ids(donors.positions(found.ids))
            yield replace(
                _from_neighbours(build, found.keep(found.ids >= 0), donors),
                ids=batch.ids[page],
                digest=digests(collection.manifold.pack(batch.points[page])),
                items=keys[page],
            )
            advance(len(points))


def _from_neighbours(build: SpectralBuild, found: Neighbours, donors: Entries) -> Entries:
    """A copy of a donor takes its entry. Any other row takes the weighted mean of the nearest."""
    count, owners, ranks = len(found.counts), found.queries, ranks_within(found.queries)
    copies = (ranks == 0) & (found.values <= build.tolerance)
    is_copy = np.isin(np.arange(count), owners[copies])
    weights = closeness(found.keep(copies | (ranks < _DONORS) & ~is_copy[owners]), len(donors.ids))
    weights = sparse.diags_array(1 / np.maximum(weights.sum(axis=1), 1e-9)) @ weights

    # By the triangle inequality, what lies within this reach lies within some donor's.
    reach = np.full(count, -1.0)
    np.maximum.at(reach, owners, donors.reach[found.ids] - found.values)
    state = np.where(reach < 0, State.NOVEL, State.LATE)
    state[owners[copies]] = donors.state[found.ids[copies]]
    reach[owners[copies]] = donors.reach[found.ids[copies]]
    links = sparse.diags_array(is_copy.astype(float)) @ weights @ donors.links
    nothing = np.empty(0)
    return Entries(
        nothing, donors.embeddings.combine(weights), links, state, reach, nothing, nothing
    )
