"""Judging spectral ranking against plain search, through the client's own searches."""

import json
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, draw
from manifold_milvus.client import ManifoldClient
from manifold_milvus.reports import Gain, Relevance
from manifold_milvus.search.groups import Groups
from manifold_milvus.search.ids import ID
from manifold_milvus.search.projection import Projection, Record
from manifold_milvus.spectral.judgements import Judgements
from manifold_milvus.spectral.quality import Judged, gain, judged_depth, label_numbers, relevance
from manifold_milvus.store import builds
from manifold_milvus.store.collection import Collection

_LABELLED_QUERIES = 200


def on_queries(
    client: ManifoldClient, collection: Collection, data: Any, relevant: Any, limit: int
) -> Relevance:
    """Where the build has tenants, a query searches the tenant of its first relevant row."""
    key, ids = _tenant_key(collection), collection.ids()
    wanted = [
        ids[rows] for rows in Judgements.of(collection.manifold, data, relevant, ids).relevant
    ]
    options: dict[str, Any] = {"data": data}
    if key:
        firsts = collection.as_ids(own[0] for own in wanted)
        rows = collection.layout.metadata(collection.fetch(firsts, Projection(keys=(key,))))
        options |= _within_tenants(key, rows)
    plain, spectral = _judged(client, collection, wanted, limit, options)
    return relevance(plain.measures, spectral.measures, limit)


def on_labels(client: ManifoldClient, collection: Collection, label: str) -> Gain:
    """With rows as queries, for which the other rows of their label and tenant are relevant."""
    key = _tenant_key(collection)
    rows = client.query(collection.name, output_fields=[label, key] if key else [label])
    ids, labels = collection.as_ids(row[ID] for row in rows), label_numbers(label, rows)
    tenants = Groups().numbers(row.get(key) if key else None for row in rows)
    asking = np.flatnonzero(labels >= 0)
    asking = asking[draw(len(asking), _LABELLED_QUERIES)]
    wanted = [
        ids[(labels == labels[row]) & (tenants == tenants[row]) & (ids != ids[row])]
        for row in asking
    ]
    options: dict[str, Any] = {"ids": ids[asking]}
    if key:
        options |= _within_tenants(key, [rows[row] for row in asking])
    plain, spectral = _judged(client, collection, wanted, judged_depth(labels), options)
    return gain(label, plain.quality, spectral.quality)


def _tenant_key(collection: Collection) -> str | None:
    return builds.require(collection).index.settings.options.partition_by


def _within_tenants(key: str, rows: list[Record]) -> dict[str, Any]:
    return {
        "filter": f"$meta[{json.dumps(key)}] == {{tenant}}",
        "filter_params": [{"tenant": row.get(key, "")} for row in rows],
    }


def _judged(
    client: ManifoldClient,
    collection: Collection,
    wanted: list[Array],
    limit: int,
    options: dict[str, Any],
) -> tuple[Judged, Judged]:
    plain = client.search(collection.name, limit=limit, **options)
    spectral = client.search(collection.name, limit=limit, rerank="spectral", **options)
    return Judged(list(plain.ids), wanted, limit), Judged(list(spectral.ids), wanted, limit)
