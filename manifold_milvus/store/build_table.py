"""A ``SpectralIndex`` in a hidden collection, which a property of its owner points to.

The rows from 0 hold φ, one node each, so that Milvus can rank by it. Rows with negative ids hold
the other arrays as text.
"""

import json
import threading
from binascii import a2b_base64
from collections.abc import Mapping
from functools import partial
from math import ceil
from typing import NamedTuple, Self

import numpy as np

from manifold_milvus.arrays import Array, FrozenModel, spans
from manifold_milvus.engine import MESSAGE_BYTES, Engine, Scope, VectorQuery
from manifold_milvus.errors import BuildGoneError, DamagedDataError, RefusedError, SpecError
from manifold_milvus.filters.tree import Compare, Key
from manifold_milvus.progress import progress
from manifold_milvus.schema import Description, Field, objects
from manifold_milvus.search.ids import ID
from manifold_milvus.search.neighbours import as_table
from manifold_milvus.spectral.index import ARRAYS, VERSION, Settings, SpectralIndex
from manifold_milvus.spectral.methods import Build
from manifold_milvus.store import codec
from manifold_milvus.store.disk_cache import ArrayInfo, DiskCache, Fill, crc32
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.layout import id_field, padded_dim
from manifold_milvus.store.names import OWNER_PROPERTY, SPECTRAL_PROPERTY
from manifold_milvus.threads import map_ahead

_CHUNK_BYTES = codec.LONGEST_TEXT // 4 * 3
_CHUNKS_A_REQUEST = 128


class LoadedBuild(NamedTuple):
    """A client's copy of the build whose property is ``text``."""

    text: str
    build: Build
    index_type: str

    @property
    def table(self) -> str | None:
        return table_in_service({SPECTRAL_PROPERTY: self.text})


class StoredArray(ArrayInfo):
    """``first`` is the id of its first chunk; the others count down from there."""

    first: int


class StoredBuild(FrozenModel):
    """The property that puts a build into service."""

    table: str
    index: Index
    settings: Settings
    arrays: dict[str, StoredArray]

    @classmethod
    def of(cls, table: str, index: Index, built: SpectralIndex) -> Self:
        arrays, first = {}, -1
        for name in ARRAYS:
            array = built.array(name)
            arrays[name] = StoredArray(
                shape=array.shape, dtype=array.dtype.str, crc32=crc32(array), first=first
            )
            first -= 0 if name == "vectors" else ceil(array.nbytes / _CHUNK_BYTES)
        return cls(table=table, index=index, settings=built.settings, arrays=arrays)

    @classmethod
    def parse(cls, text: str) -> Self:
        if (version := json.loads(text)["settings"]["version"]) > VERSION:
            raise SpecError(
                f"the spectral build has version {version}, and this release reads up to "
                f"{VERSION}; upgrade manifold-milvus"
            )
        return cls.model_validate_json(text)


def table_in_service(properties: Mapping[str, str]) -> str | None:
    try:
        return str(json.loads(properties[SPECTRAL_PROPERTY])["table"])
    except (KeyError, ValueError):  # a damaged property is reported when its build is needed
        return None


class BuildTable:
    """It also serves as ``RemoteVectors``."""

    def __init__(self, engine: Engine, build: StoredBuild, owner: str = "") -> None:
        self._engine, self._build, self._rank = engine, build, build.settings.rank
        self._dim, self._index = padded_dim(self._rank), build.index.on("vector", "IP")
        fields = (
            id_field("int"),
            Field.of("vector", "FLOAT_VECTOR", dim=self._dim),
            Field.of("text", "VARCHAR", max_length=codec.LONGEST_TEXT),
        )
        self._table = Description(build.table, fields, properties={OWNER_PROPERTY: owner})
        self._page_rows = MESSAGE_BYTES // (4 * self._dim + 16)

    def save(self, built: SpectralIndex) -> None:
        """It returns once every client can read all of it."""
        engine, table, vectors = self._engine, self._table, built.array("vectors")
        engine.create(table)
        engine.create_index(table.name, self._index)
        with progress("storing the build", len(vectors), "nodes") as advance:
            for page in spans(len(vectors), self._page_rows):
                nodes = np.arange(page.start, page.stop)
                self._put(nodes, vectors[page], [""] * len(nodes))
                advance(len(nodes))
        for name in set(ARRAYS) - {"vectors"}:
            data = np.ascontiguousarray(built.array(name)).reshape(-1).view(np.uint8)
            chunks, ids = list(spans(len(data), _CHUNK_BYTES)), self._chunk_ids(name)
            for part in spans(len(chunks), _CHUNKS_A_REQUEST):
                texts = [codec.encode(data[chunk]) for chunk in chunks[part]]
                self._put(ids[part], np.zeros((len(texts), 1)), texts)
        if len(vectors) >= engine.capabilities.flush_rows:
            engine.flush(table.name, wait=False)
        engine.load(table.name)
        engine.using(None, "Strong").count(Scope(table))

    def open(
        self, cache: DiskCache, most_bytes: int, built: SpectralIndex | None = None
    ) -> SpectralIndex:
        """Arrays come from the cache, from the index just ``built``, or from Milvus."""
        arrays: dict[str, Array] = {}
        loading, settings = threading.Lock(), self._build.settings

        def array(name: str, fill: Fill | None = None) -> Array:
            if name not in arrays:
                with loading:
                    if name not in arrays:
                        fill = fill or partial(self._download, name)
                        info = self._build.arrays[name]
                        arrays[name] = cache.array(self._table.name, name, info, fill)
            return arrays[name]

        is_large = 4 * self._rank * settings.nodes > most_bytes
        if built:
            for name in ARRAYS:
                if name != "vectors" or not is_large:
                    array(name, partial(np.copyto, src=built.array(name)))
        return SpectralIndex(settings, array, self if is_large else None)

    def check(self) -> None:
        """Read all of it, and raise if it is damaged."""
        for name, stored in self._build.arrays.items():
            self._download(name, np.empty(stored.shape, stored.dtype))

    def at(self, nodes: Array) -> Array:
        return self._fetch(nodes, "vector")[:, : self._rank]

    def top(self, vectors: Array, count: int, start: int, stop: int) -> Array:
        capabilities = self._engine.capabilities
        count = min(count, capabilities.most_hits)
        query = VectorQuery(
            self._index,
            self._padded(vectors),
            count,
            self._build.index.search_params(count, {}, capabilities),
        )
        scope = Scope(self._table).where(Compare(Key(ID), ">=", start), Compare(Key(ID), "<", stop))
        hits = self._engine.search(scope, query)
        return as_table(hits.counts, hits.columns[ID])

    def _download(self, name: str, out: Array) -> None:
        if name == "vectors":
            with progress("loading the spectral build", len(out), "nodes") as advance:
                pages = [np.arange(p.start, p.stop) for p in spans(len(out), self._page_rows)]
                for nodes, vectors in zip(pages, map_ahead(self.at, pages), strict=True):
                    out[nodes] = vectors
                    advance(len(nodes))
        else:
            data, ids = out.reshape(-1).view(np.uint8), self._chunk_ids(name)
            for part in spans(len(ids), _CHUNKS_A_REQUEST):
                texts = self._fetch(ids[part], "text")
                chunk = np.frombuffer(b"".join(map(a2b_base64, texts)), np.uint8)
                room = data[part.start * _CHUNK_BYTES :][: len(chunk)]
                room[:] = chunk[: len(room)]
        if crc32(out) != self._build.arrays[name].crc32:
            raise _damaged()

    def _fetch(self, ids: Array, field: str) -> Array:
        try:
            rows = self._engine.fetch(Scope(self._table), ids, [field])
        except RefusedError:
            if self._engine.describe(self._table.name) is None:
                raise BuildGoneError from None
            self._engine.load(self._table.name)
            rows = self._engine.fetch(Scope(self._table), ids, [field])
        if len(rows[ID]) < len(ids):
            raise _damaged()
        return rows[field]

    def _chunk_ids(self, name: str) -> Array:
        stored = self._build.arrays[name]
        return stored.first - np.arange(ceil(stored.bytes / _CHUNK_BYTES))

    def _put(self, ids: Array, vectors: Array, texts: list[str]) -> None:
        columns = {ID: ids, "vector": self._padded(vectors), "text": objects(texts)}
        self._engine.put(self._table, columns, new=True)

    def _padded(self, vectors: Array) -> Array:
        return np.pad(vectors.astype(np.float32), ((0, 0), (0, self._dim - vectors.shape[1])))


def _damaged() -> DamagedDataError:
    return DamagedDataError("the spectral build is damaged; run build_spectral, or build-spectral")
