"""All that is particular to format 1. See docs/format.md.

Its spec is in rows of a partition of their own, its rows have no stamps, and its partitions are
Milvus's own. Such a collection is only read, until a reindex brings it to the current format.
"""

import json
from binascii import a2b_base64
from functools import cached_property

import numpy as np
from scipy import sparse

from manifold_milvus.arrays import Array, Id, PackedArray, positions
from manifold_milvus.engine import Engine, Scope
from manifold_milvus.errors import BuildGoneError, CollectionError
from manifold_milvus.filters.tree import one_of
from manifold_milvus.schema import Description
from manifold_milvus.search.ids import ID, RESERVED_PREFIX, id_array
from manifold_milvus.search.projection import Projection
from manifold_milvus.spectral.index import BuildOptions, Settings, SpectralIndex, pack_values
from manifold_milvus.spectral.pooling import weights_of_rows
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.layout import PARTITION, Fields
from manifold_milvus.store.spec import checksum

_SPEC_PARTITION = f"{RESERVED_PREFIX}spec"
_LINK = np.dtype([("node", "<i4"), ("weight", "<f4")])
NOT_THE_SPEC = ~one_of(PARTITION, [_SPEC_PARTITION])


def read_spec(engine: Engine, description: Description, fields: Fields) -> str | None:
    def spec_id(part: int) -> Id:
        return -(2**63) + 1 + part if fields.id_type == "int" else f"{_SPEC_PARTITION}_{part}"

    def read(parts: range) -> list[str]:
        ids = id_array(map(spec_id, parts), fields.id_type)
        rows = engine.using(None, "Strong").fetch(Scope(description), ids, fields.points[:1])
        return list(rows[fields.points[0]])

    first = Scope(description, one_of(ID, [spec_id(0)]))
    parts = list(engine.load_and_scan(first, fields.points[:1], limit=1)[fields.points[0]])
    if not parts:  # its partition alone may be released
        engine.load(description.name, engine.replicas(description.name))
        parts = read(range(1))
    count = parts[0].partition(":")[0] if parts else ""
    if count.isdecimal() and len(count) < 5:
        parts += read(range(1, int(count)))
    text = "".join(part.partition(":")[2] for part in parts)
    return text if checksum(text) == fields.checksum else None


def is_old_build(text: str) -> bool:
    return "spectrum" in json.loads(text)


def read_settings(text: str) -> Settings:
    """Of a spectral build."""
    old = json.loads(text)
    eigenvalues = PackedArray.model_validate_json(json.dumps(old["spectrum"]["eigenvalues"]))
    kept = ("neighbours", "query_neighbours", "tolerance", "rows", "nodes", "components")
    return Settings(
        version=1,
        options=BuildOptions(group_by=old["group_by"], pooling=old["pooling"]),
        rank=eigenvalues.shape[0],
        alpha=old["spectrum"]["alpha"],
        eigenvalues=eigenvalues,
        **{key: old[key] for key in kept},
    )


def read_build(collection: Collection, text: str) -> tuple[SpectralIndex, str]:
    """A spectral build with its index type. Its table has an entry for each row, with its links.

    The entries of rows that came after the build are passed over.
    """
    old, settings, engine = json.loads(text), read_settings(text), collection.engine
    if (table := engine.describe(old["table"])) is None:
        raise BuildGoneError
    scope = Scope(table).where(one_of("state", [0]))
    ids = engine.load_and_scan(scope)[ID]
    rows = engine.fetch(scope, ids, ["vector", "links", "node", "digest", "item"])

    nodes, first = np.unique(rows["node"], return_index=True)
    vectors = np.zeros((settings.nodes, settings.rank), np.float32)
    vectors[nodes] = rows["vector"][first, : settings.rank]
    lists = [a2b_base64(encoded) for encoded in rows["links"][first]]
    links = np.frombuffer(b"".join(lists), _LINK)
    counts = [len(own) // _LINK.itemsize for own in lists]
    edges = links["weight"], (np.repeat(nodes, counts), links["node"])
    graph = sparse.csr_array(edges, (settings.nodes, settings.nodes))
    graph = graph.maximum(graph.T).tocsr()  # one end of an edge is enough, so deleted rows conduct
    items, item_of_row = np.unique(rows["item"], return_inverse=True)
    arrays = {
        "ids": rows[ID],
        "node_of_row": rows["node"],
        "digests": rows["digest"],
        "stamps": rows["digest"],
        "items": pack_values([json.loads(item) for item in items if item]),
        "item_of_row": item_of_row,
        "item_weights": _item_weights(collection, settings.options, rows[ID], item_of_row),
        "indptr": graph.indptr.astype(np.int64),
        "links": graph.indices.astype(np.int32),
        "link_weights": graph.data.astype(np.float32),
        "starts": np.array([0, settings.nodes]),
        "eigenvalues": settings.eigenvalues.array[None],
        "vectors": vectors,
    }
    return SpectralIndex(settings, arrays.__getitem__), old["index"]["type"]


def _item_weights(
    collection: Collection, options: BuildOptions, ids: Array, item_of_row: Array
) -> Array:
    """They were not stored, so they are worked out from the rows that are left."""
    weights = np.zeros(len(ids))
    if options.group_by:
        batch = collection.layout.batch(collection.fetch(ids, Projection(point=True)))
        left, points = positions(ids, batch.ids), collection.manifold.canonical(batch.points)
        weights[left] = weights_of_rows(
            collection.adapter, points, item_of_row[left], options.pooling
        )
    return weights


class Format1Collection(Collection):
    @cached_property
    def _read_partitions(self) -> tuple[str, ...]:
        return self.partitions

    def require_current_format(self) -> None:
        raise CollectionError(
            f"{self.name!r} is stored in format 1, which is only read; to write to it, first run "
            f"`manifold-milvus reindex {self.name}`"
        )
