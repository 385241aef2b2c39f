"""Spectral embeddings in hidden collections, which a property of their owner points to."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import numpy as np
from pymilvus import DataType, MilvusClient
from scipy import sparse

from manifold_milvus.arrays import Array, FrozenModel, Id, spans
from manifold_milvus.records.ids import ID, LONGEST_ID_BYTES, RESERVED_PREFIX, IdType, id_array
from manifold_milvus.spectral.embeddings import Embeddings, Spectrum
from manifold_milvus.spectral.pooling import Pooling
from manifold_milvus.spectral.ranking import Scores
from manifold_milvus.store import codec
from manifold_milvus.store.collection import SPECTRAL_PROPERTY, Collection
from manifold_milvus.store.connection import MESSAGE_BYTES
from manifold_milvus.store.filters import one_of
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.layout import add_id_field, padded_dim
from manifold_milvus.store.table import Row, Table

_ENTRY = np.dtype([("node", "<i4"), ("weight", "<f4")])
# The largest entries that a row keeps of each sparse vector.
_MOST_ENTRIES = {"anchors": 256, "hops": 2048, "links": 2048}
_ROW_BYTES = 11 * sum(_MOST_ENTRIES.values()) + 3 * LONGEST_ID_BYTES
_FEW_ROWS = 2048
_SCALARS = {"state": DataType.INT64, "reach": DataType.DOUBLE, "digest": DataType.INT64}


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
    def in_service(cls, properties: dict[str, str]) -> Self | None:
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


def table_prefix(checksum: str) -> str:
    return f"{RESERVED_PREFIX}spectral_{checksum}"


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
        known = {id_: row for row, id_ in enumerate(self.ids.tolist())}
        return np.array([known.get(id_, -1) for id_ in ids.tolist()], int)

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
        self._connection, self._build = collection.connection, build
        self.id_type: IdType = "str" if of_items else collection.spec.id_type
        self.table = Table(collection.connection, build.tables[1 if of_items else 0])
        self._dim, self.built_rows = padded_dim(build.rank), build.rows

    def create(self) -> None:
        schema = MilvusClient.create_schema(auto_id=False)
        add_id_field(schema, self.id_type)
        schema.add_field("vector", DataType.FLOAT_VECTOR, dim=self._dim)
        for name in (*_MOST_ENTRIES, "item"):
            schema.add_field(name, DataType.VARCHAR, max_length=codec.LONGEST_TEXT)
        for name, dtype in (_SCALARS | {"node": DataType.INT64}).items():
            schema.add_field(name, dtype)
        self._connection.call(
            "create_collection", self.table.name, schema=schema, consistency_level="Session"
        )
        self._build.index.create(self._connection, self.table.name, "vector", "IP")

    def put(self, entries: Entries) -> None:
        embeddings = entries.embeddings
        columns = {
            ID: entries.ids.tolist(),
            "vector": self._padded(embeddings.vectors),
            "anchors": _encode(embeddings.anchors, _MOST_ENTRIES["anchors"]),
            "hops": _encode(embeddings.hops, _MOST_ENTRIES["hops"]),
            "links": _encode(entries.links, _MOST_ENTRIES["links"]),
            "item": entries.items.tolist(),
            "node": entries.nodes.tolist(),
        } | {name: getattr(entries, name).tolist() for name in _SCALARS}
        rows = [
            dict(zip(columns, values, strict=True))
            for values in zip(*columns.values(), strict=True)
        ]
        largest = max((sum(len(row[name]) for name in _MOST_ENTRIES) for row in rows), default=0)
        for part in spans(len(rows), MESSAGE_BYTES // (largest + 4 * self._dim + 2048)):
            self.table.put(rows[part])

    def get(self, ids: Sequence[Id], *, whole: bool = True) -> Entries:
        """The entries that exist. Without ``whole``, hops and links are left empty."""
        sparse_fields = list(_MOST_ENTRIES) if whole else ["anchors"]
        size = 4 * self._dim + (_ROW_BYTES if whole else 4096)
        rows = self.table.fetch(ids, ["vector", "item", *_SCALARS, *sparse_fields], size)
        vectors = np.array([row["vector"] for row in rows], np.float32).reshape(-1, self._dim)
        anchors, hops, links = (self._decode(rows, name) for name in _MOST_ENTRIES)
        return Entries(
            id_array((row[ID] for row in rows), self.id_type),
            Embeddings(vectors[:, : self._build.rank], anchors, hops),
            links,
            state=np.array([row["state"] for row in rows], int),
            reach=np.array([row["reach"] for row in rows], float),
            digest=np.array([row["digest"] for row in rows], np.int64),
            items=id_array((row["item"] for row in rows), "str"),
        )

    def column(self, ids: Sequence[Id], name: str) -> dict[Id, Id]:
        return {row[ID]: row[name] for row in self.table.fetch(ids, [name], 3 * LONGEST_ID_BYTES)}

    def ids_where(self, field: str, values: Sequence[Id]) -> list[Id]:
        conditions = (one_of(field, values[part]) for part in spans(len(values), 8192))
        return [id_ for condition in conditions for id_ in self._matching(condition)]

    def pages(self, id_pages: Iterator[list[Id]], *, whole: bool = False) -> Iterator[Entries]:
        for ids in id_pages:
            for part in spans(len(ids), 4096):
                yield self.get(ids[part], whole=whole)

    def count(self, state: State | None = None) -> int:
        return self.table.count("" if state is None else f"state == {state.value}")

    def has_any(self, state: State) -> bool:
        condition = f"state == {state.value}"
        if self._search_beats_query:
            return bool(self._probe(condition, 1))
        return bool(self.table.query(condition, [ID], limit=1))

    def top(self, vectors: Array, count: int) -> tuple[Scores, sparse.csr_array]:
        params = {"metric_type": "IP", "params": self._build.index.search_params(count, None)}
        replies = self.table.search(
            "vector", self._padded(vectors), count, params, ["anchors"], 4096
        )
        counts, ids, dots, rows = [], [], [], []
        for hits in replies:
            counts.append(len(hits))
            ids += hits.ids
            dots += hits.distances
            rows += [hit["entity"] for hit in hits]
        owners = np.repeat(np.arange(len(vectors)), counts)
        scores = Scores(owners, id_array(ids, self.id_type), np.array(dots))
        return scores, self._decode(rows, "anchors")

    def at_nodes(self, nodes: Array) -> tuple[Array, Embeddings]:
        entries = self.get(self.ids_where("node", nodes.tolist()), whole=False)
        return entries.ids, entries.embeddings

    def _matching(self, condition: str) -> list[Id]:
        if self._search_beats_query and len(ids := self._probe(condition, _FEW_ROWS)) < _FEW_ROWS:
            return sorted(ids)
        return [id_ for page in self.table.id_pages(condition) for id_ in page]

    @property
    def _search_beats_query(self) -> bool:
        """On Lite a filtered search is several times faster, and these indexes miss no row."""
        return self._connection.is_lite and self._build.index.type in ("FLAT", "IVF_FLAT")

    def _probe(self, condition: str, limit: int) -> list[Id]:
        """Up to ``limit`` matching ids, from a search of every list."""
        lists = self._build.index.params.get("nlist", 1)
        params = {"metric_type": "IP", "params": {"nprobe": lists}}
        vector, table = np.zeros((1, self._dim), np.float32), replace(self.table, filter=condition)
        return list(next(table.search("vector", vector, limit, params)).ids)

    def _padded(self, vectors: Array) -> Array:
        return np.pad(vectors.astype(np.float32), ((0, 0), (0, self._dim - vectors.shape[1])))

    def _decode(self, rows: Sequence[Row], name: str) -> sparse.csr_array:
        entries, counts = codec.decode_ragged([row.get(name, "") for row in rows], _ENTRY)
        starts = np.append(0, np.cumsum(counts))
        structure = entries["weight"].copy(), entries["node"].copy(), starts
        return sparse.csr_array(structure, (len(rows), self._build.nodes))


def _encode(matrix: sparse.csr_array, most: int) -> list[str]:
    entries = np.empty(matrix.nnz, _ENTRY)
    entries["node"], entries["weight"] = matrix.indices, matrix.data
    rows = np.split(entries, matrix.indptr[1:-1])[: matrix.shape[0]]
    return [
        codec.encode(row if len(row) <= most else row[np.argsort(-np.abs(row["weight"]))[:most]])
        for row in rows
    ]
