"""Spectral embeddings in hidden collections, which a property of their owner points to."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np
from scipy import sparse

from manifold_milvus.arrays import Array, FrozenModel, Id, positions, spans
from manifold_milvus.engine import (
    Columns,
    Description,
    Field,
    Scope,
    VectorQuery,
    objects,
    requests_for,
    take,
)
from manifold_milvus.filters import one_of
from manifold_milvus.records.ids import ID, LONGEST_ID_BYTES, IdType, id_array
from manifold_milvus.spectral.embeddings import Embeddings, Spectrum
from manifold_milvus.spectral.pooling import Pooling
from manifold_milvus.spectral.ranking import Scores
from manifold_milvus.store import codec
from manifold_milvus.store.collection import SPECTRAL_PROPERTY, Collection
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.layout import id_field, padded_dim
from manifold_milvus.store.names import OWNER_PROPERTY

_ENTRY = np.dtype([("node", "<i4"), ("weight", "<f4")])
# The largest entries that a row keeps of each sparse vector.
_MOST_ENTRIES = {"anchors": 256, "hops": 2048, "links": 2048}
_SCALARS = {"state": "INT64", "reach": "DOUBLE", "digest": "INT64"}


class State(IntEnum):
    IN_GRAPH = 0
    LATE = 1  # written after the build, and embedded from its neighbours
    NOVEL = 2  # late, and further from every neighbour than the graph's own edges go


class SpectralBuild(FrozenModel):
    """What searches and writes need to know about the build that is in service."""

    table: str
    spectrum: Spectrum
    index: Index
    rows: int
    nodes: int
    components: int
    neighbours: int
    query_neighbours: int
    tolerance: float
    group_by: str | None
    pooling: Pooling

    @classmethod
    def in_service(cls, properties: Mapping[str, str]) -> Self | None:
        text = properties.get(SPECTRAL_PROPERTY)
        return cls.model_validate_json(text) if text else None

    @property
    def started(self) -> int:
        """When the build began, in nanoseconds: the end of its table's name."""
        return int(self.table.rpartition("_")[2], 16)

    @property
    def tables(self) -> list[str]:
        """The table of rows, and that of items if there are any."""
        return [self.table, f"{self.table}_items"] if self.group_by else [self.table]

    @property
    def rank(self) -> int:
        return self.spectrum.eigenvalues.shape[0]


def digests(packed_points: Array) -> Array:
    """Fingerprints of stored points, which tell whether an embedding is still theirs."""
    sums = b"".join(hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in packed_points)
    return np.frombuffer(sums, "<i8")


@dataclass(frozen=True)
class Entries:
    """Rows of an embedding table. ``links`` are rows of 𝒲; ``items`` are JSON texts, or empty."""

    ids: Array
    embeddings: Embeddings
    links: sparse.csr_array
    state: Array
    reach: Array
    digest: Array
    items: Array

    def positions(self, ids: Array) -> Array:
        """Where each id is among these entries, or −1."""
        return positions(self.ids, ids)

    @property
    def nodes(self) -> Array:
        """The node on which each row mostly stands."""
        if not len(self.ids):
            return np.empty(0, int)
        return np.asarray(self.embeddings.anchors.argmax(axis=1))


class EmbeddingTable:
    """The embeddings of a collection's rows or, with ``of_items``, of its pooled items."""

    def __init__(
        self, collection: Collection, build: SpectralBuild, *, of_items: bool = False
    ) -> None:
        self._engine, self._build = collection.engine, build
        self.id_type: IdType = "str" if of_items else collection.spec.id_type
        self._dim, self.built_rows = padded_dim(build.rank), build.rows
        self.most_hits = self._engine.capabilities.most_hits
        self._index = build.index.on("vector", "IP")
        texts = {name: codec.text_length(most) for name, most in _MOST_ENTRIES.items()}
        texts["item"] = LONGEST_ID_BYTES
        fields = (
            id_field(self.id_type),
            Field.of("vector", "FLOAT_VECTOR", dim=self._dim),
            *(Field.of(name, "VARCHAR", max_length=length) for name, length in texts.items()),
            *(Field.of(name, kind) for name, kind in (_SCALARS | {"node": "INT64"}).items()),
        )
        name = build.tables[1 if of_items else 0]
        self._table = Description(name, fields, name, properties={OWNER_PROPERTY: collection.name})
        self._all = Scope(self._table)

    def create(self) -> None:
        self._engine.create(self._table)
        self._engine.create_index(self._table.name, self._index)

    def put(self, entries: Entries, *, new: bool = False) -> None:
        embeddings = entries.embeddings
        columns = {
            ID: entries.ids,
            "vector": self._padded(embeddings.vectors),
            "anchors": _encode(embeddings.anchors, _MOST_ENTRIES["anchors"]),
            "hops": _encode(embeddings.hops, _MOST_ENTRIES["hops"]),
            "links": _encode(entries.links, _MOST_ENTRIES["links"]),
            "item": entries.items,
            "node": entries.nodes,
        } | {name: getattr(entries, name) for name in _SCALARS}
        texts = sum(np.fromiter(map(len, columns[name]), int) for name in _MOST_ENTRIES)
        for rows in requests_for(np.asarray(texts + 4 * self._dim + 2048)):
            self._engine.put(self._table, take(columns, rows), new=new)

    def delete(self, ids: Sequence[Id]) -> None:
        self._engine.delete(self._table, id_array(ids, self.id_type))

    def flush_if_due(self, written: int) -> None:
        if self._engine.is_flush_due(self._table, written):
            self._engine.flush(self._table, wait=False)

    def open(self) -> None:
        """Load the table, and return once every client can see all of it."""
        self._engine.load(self._table.name)
        self._engine.using(None, "Strong").count(self._all)

    def ids(self) -> Array:
        return self._engine.scan(self._all)[ID]

    def get(self, ids: Sequence[Id] | Array, *, whole: bool = True) -> Entries:
        """The entries that exist. Without ``whole``, hops and links are left empty."""
        sparse_fields = list(_MOST_ENTRIES) if whole else ["anchors"]
        rows = self._fetch(ids, ["vector", "item", *_SCALARS, *sparse_fields])
        anchors, hops, links = (self._decode(rows, name) for name in _MOST_ENTRIES)
        embeddings = Embeddings(rows["vector"][:, : self._build.rank], anchors, hops)
        scalars = {name: rows[name] for name in _SCALARS}
        return Entries(rows[ID], embeddings, links, items=rows["item"], **scalars)

    def column(self, ids: Sequence[Id], name: str) -> dict[Id, Id]:
        rows = self._fetch(ids, [name])
        return dict(zip(rows[ID].tolist(), rows[name].tolist(), strict=True))

    def ids_where(self, field: str, values: Sequence[Id]) -> list[Id]:
        scopes = (self._all.where(one_of(field, values[part])) for part in spans(len(values), 8192))
        return [id_ for scope in scopes for id_ in self._engine.scan(scope)[ID].tolist()]

    def pages(self, ids: Array, *, whole: bool = False) -> Iterator[Entries]:
        return (self.get(ids[part], whole=whole) for part in spans(len(ids), 4096))

    def count(self, state: State) -> int:
        return self._engine.count(self._all.where(one_of("state", [state.value])))

    def top(self, vectors: Array, count: int) -> tuple[Scores, sparse.csr_array]:
        params = self._build.index.search_params(count, {}, self._engine.capabilities)
        query = VectorQuery(self._index, self._padded(vectors), count, params, ["anchors"])
        hits = self._engine.search(self._all, query)
        owners = np.repeat(np.arange(len(vectors)), hits.counts)
        return Scores(owners, hits.columns[ID], hits.scores), self._decode(hits.columns, "anchors")

    def at_nodes(self, nodes: Array) -> tuple[Array, Embeddings]:
        entries = self.get(self.ids_where("node", nodes.tolist()), whole=False)
        return entries.ids, entries.embeddings

    def _fetch(self, ids: Sequence[Id] | Array, fields: Sequence[str]) -> Columns:
        return self._engine.fetch(self._all, id_array(ids, self.id_type), fields)

    def _padded(self, vectors: Array) -> Array:
        return np.pad(vectors.astype(np.float32), ((0, 0), (0, self._dim - vectors.shape[1])))

    def _decode(self, rows: Columns, name: str) -> sparse.csr_array:
        texts = rows[name].tolist() if name in rows else [""] * len(rows[ID])
        entries, counts = codec.decode_ragged(texts, _ENTRY)
        starts = np.append(0, np.cumsum(counts))
        structure = entries["weight"].copy(), entries["node"].copy(), starts
        return sparse.csr_array(structure, (len(texts), self._build.nodes))


def _encode(matrix: sparse.csr_array, most: int) -> Array:
    entries = np.empty(matrix.nnz, _ENTRY)
    entries["node"], entries["weight"] = matrix.indices, matrix.data
    rows = np.split(entries, matrix.indptr[1:-1])[: matrix.shape[0]]
    return objects(
        [
            codec.encode(
                row if len(row) <= most else row[np.argsort(-np.abs(row["weight"]))[:most]]
            )
            for row in rows
        ]
    )
