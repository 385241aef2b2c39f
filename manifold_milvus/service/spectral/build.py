"""Building embeddings beside the ones in service, and saying how good they are."""

import logging
import time
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from pydantic import Field
from scipy.sparse.csgraph import connected_components

from manifold_milvus.arrays import Array, FrozenModel, spans
from manifold_milvus.errors import CollectionError, UnreachableError
from manifold_milvus.progress import progress
from manifold_milvus.records.projection import Projection
from manifold_milvus.service.reads import read_all
from manifold_milvus.service.spectral import items, updates
from manifold_milvus.spectral.embeddings import Decomposition
from manifold_milvus.spectral.graph import build_graph, default_neighbours
from manifold_milvus.spectral.pooling import Pooling
from manifold_milvus.store import creation, swap
from manifold_milvus.store.collection import SPECTRAL_PROPERTY, Collection
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.names import spectral_prefix
from manifold_milvus.store.spectral import (
    EmbeddingTable,
    Entries,
    SpectralBuild,
    State,
    digests,
)
from manifold_milvus.store.writer import writing

logger = logging.getLogger(__name__)

_PAGE_ROWS = 8192


class BuildOptions(FrozenModel):
    rank: int = Field(ge=1, le=4096)
    alpha: float = Field(gt=0, le=0.9999)
    neighbours: int | None = Field(ge=1, le=64)
    query_neighbours: int | None = Field(ge=1, le=64)
    backbone: bool
    group_by: str | None
    pooling: Pooling
    # HNSW is not offered: it misses many inner products when norms vary as widely as these do.
    index_type: Literal["FLAT", "IVF_FLAT"] | None


def build(collection: Collection, options: BuildOptions) -> None:
    with writing(collection):
        name = f"{spectral_prefix(collection.checksum)}_{time.time_ns():x}"
    latest = collection.strongly()
    wanted = Projection(keys=(options.group_by,) if options.group_by else ())
    stored = read_all(latest, latest.scope(), wanted)
    points, ids, metadata = stored.points, stored.ids, stored.metadata
    del stored
    keys = items.item_keys(options.group_by, ids, metadata)
    fingerprints = digests(collection.manifold.pack(points))
    points = collection.manifold.canonical(points)

    k = options.neighbours or default_neighbours(len(ids))
    graph = build_graph(collection.adapter, points, k, backbone=options.backbone)
    decomposition = Decomposition.of(graph, options.rank, options.alpha)
    built = SpectralBuild(
        table=name,
        spectrum=decomposition.spectrum,
        index=_index(options, collection, len(ids)),
        rows=len(ids),
        nodes=graph.adjacency.shape[0],
        components=connected_components(graph.adjacency, directed=False, return_labels=False),
        neighbours=k,
        query_neighbours=options.query_neighbours or max(1, k // 2),
        tolerance=graph.tolerance,
        group_by=options.group_by,
        pooling=options.pooling,
    )

    def row_entries() -> Iterator[Entries]:
        for page in spans(len(ids), _PAGE_ROWS):
            rows, nodes = np.arange(page.start, page.stop), graph.node_of_row[page]
            state = np.full(len(rows), State.IN_GRAPH)
            embeddings, links = decomposition.embeddings(rows), graph.adjacency[nodes]
            yield Entries(
                ids[page],
                embeddings,
                links,
                state,
                graph.reach[nodes],
                fingerprints[page],
                keys[page],
            )

    def item_entries() -> Iterator[Entries]:
        for rows in _whole_items(keys):
            yield items.pool(
                collection, built, keys[rows], points[rows], decomposition.embeddings(rows)
            )

    try:
        _fill(EmbeddingTable(collection, built), row_entries(), len(ids))
        if options.group_by:
            _fill(EmbeddingTable(collection, built, of_items=True), item_entries(), len(set(keys)))
        _put_in_service(collection.reopened(), built)
    except UnreachableError:
        raise
    except BaseException:
        current = swap.find(collection.engine, collection.name)
        if not current or SpectralBuild.in_service(current.properties) != built:
            creation.drop_helpers(collection.engine, built.table)
        raise


def _index(options: BuildOptions, collection: Collection, rows: int) -> Index:
    if (options.index_type or ("FLAT" if collection.is_exact else "IVF_FLAT")) == "FLAT":
        return Index.of("FLAT")
    return Index.of("IVF_FLAT", {"nlist": max(1, min(round(rows**0.5), rows // 40))})


def _whole_items(keys: Array) -> Iterator[Array]:
    """Pages of rows that split no item."""
    item_of_row = np.unique(keys, return_inverse=True)[1]
    pages = (np.cumsum(np.bincount(item_of_row)) // _PAGE_ROWS)[item_of_row]
    for page in np.unique(pages):
        yield np.flatnonzero(pages == page)


def _fill(table: EmbeddingTable, pages: Iterator[Entries], total: int) -> None:
    table.create()
    with progress("storing embeddings", total) as advance:
        for entries in pages:
            table.put(entries, new=True)
            advance(len(entries.ids))
    table.flush_if_due(total)
    table.open()


def _put_in_service(collection: Collection, built: SpectralBuild) -> None:
    """One change of a property switches every client over. Until then the old build serves."""
    if collection.strongly().count() != built.rows:
        updates.catch_up(collection, built)

    def switch(current: Collection) -> SpectralBuild | None:
        former = SpectralBuild.in_service(current.reopened().properties)
        if former and former.started > built.started:
            raise CollectionError(
                "a build that started later is in service, so this one is dropped"
            )
        if current.manifold != collection.manifold:
            raise CollectionError("a reindex changed the manifold meanwhile; build again")
        current.set_properties({SPECTRAL_PROPERTY: built.model_dump_json()})
        return former

    with writing(collection) as writer:
        previous = writer.apply(switch)
    # After the lease all writers embed for this build, and this pass covers those before it.
    time.sleep(collection.engine.capabilities.lease_seconds)
    updates.catch_up(collection.reopened(), built)
    if previous and previous != built:
        creation.drop_helpers(collection.engine, previous.table)
    # Tables from earlier on are the remains of interrupted builds.
    prefix = built.table.rpartition("_")[0]
    creation.drop_helpers(collection.engine, prefix, keep=lambda name: name >= built.table)
    logger.info("the spectral build of %r is in service", collection.name)


def describe(collection: Collection, count: int) -> dict[str, Any] | None:
    if (built := SpectralBuild.in_service(collection.properties)) is None:
        return None
    table = EmbeddingTable(collection, built)
    in_graph, novel = min(table.count(State.IN_GRAPH), count), table.count(State.NOVEL)
    added, removed = count - in_graph, max(built.rows - in_graph, 0)
    staleness = (added + removed) / max(count + removed, 1)
    return {
        "rank": built.rank,
        "alpha": built.spectrum.alpha,
        **built.model_dump(
            include={"rows", "nodes", "components", "neighbours", "query_neighbours"}
        ),
        "group_by": built.group_by,
        "pooling": built.pooling if built.group_by else None,
        "index_type": built.index.type,
        "eigenvalues": built.spectrum.eigenvalues.array.tolist(),
        "rows_added": added,
        "rows_novel": novel,
        "rows_removed": removed,
        "staleness": staleness,
        "summary": f"{_rank_verdict(built)} {_staleness_verdict(staleness, added, novel, removed)}",
    }


def _rank_verdict(built: SpectralBuild) -> str:
    graph = f"The graph has {built.nodes} nodes in {built.components} components."
    if built.rank == built.nodes:
        return f"{graph} The rank is full, so scores equal diffusion."
    if 2 * built.components > built.rank:
        return (
            f"{graph} Each component uses up one of the {built.rank} eigenvectors, so the rank is "
            f"too low: raise it above {4 * built.components}, or raise neighbours."
        )
    gain = built.spectrum.transfer()[-1]
    verdict = (
        "the rank is enough" if gain < 0.25 else "a higher rank would come closer to diffusion"
    )
    return (
        f"{graph} The last eigenvalue kept is {built.spectrum.eigenvalues.array[-1]:.3f}, where "
        f"the filter passes {gain:.0%}: {verdict}."
    )


def _staleness_verdict(staleness: float, added: int, novel: int, removed: int) -> str:
    if not staleness:
        return "The build is up to date."
    advice = "rebuild now" if staleness > 0.3 else "no rebuild is needed yet"
    return (
        f"Since the build, {added} rows were written ({novel} unlike any in the graph) and "
        f"{removed} removed, so it is {staleness:.0%} stale: {advice}."
    )
