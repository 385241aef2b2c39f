"""Vector search over the parts of a Lite collection."""

import faiss
import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.engine.lite.rows import Part, Rows, gather
from manifold_milvus.engine.model import Hits, Scope, VectorQuery
from manifold_milvus.schema import take

_METRICS = {"L2": faiss.METRIC_L2, "IP": faiss.METRIC_INNER_PRODUCT}
_METRICS["COSINE"] = _METRICS["IP"]
# An approximate index finds little when a filter keeps this small a share, and a scan is quick.
_NARROW_SHARE = 0.05


def search(rows: Rows, scope: Scope, query: VectorQuery) -> Hits:
    parts = [(part, mask) for part, mask in rows.within(scope) if mask.any()]
    if not parts:
        empty = scope.collection.empty(query.fields)
        return Hits(np.zeros(len(query.vectors), int), np.empty(0), empty)
    found = [_nearest(part, mask, scope, query) for part, mask in parts]
    costs, members = (np.hstack(side) for side in zip(*found, strict=True))
    sources = np.repeat(np.arange(len(parts)), [side.shape[1] for side, _ in found])
    costs[members < 0] = np.inf
    best = np.argsort(costs, axis=1, kind="stable")[:, : query.count]
    costs, members = (np.take_along_axis(side, best, 1) for side in (costs, members))
    present = members >= 0
    sources, members = sources[best[present]], members[present]

    chosen = [(part, members[sources == number]) for number, (part, _) in enumerate(parts)]
    columns = gather(scope.collection, chosen, query.fields)
    if len(parts) > 1:
        places = np.empty(len(sources), int)
        places[np.argsort(sources, kind="stable")] = np.arange(len(sources))
        columns = take(columns, places)
    sign = 1.0 if query.index.metric == "L2" else -1.0
    return Hits(present.sum(axis=1), sign * costs[present].astype(float), columns)


def _nearest(part: Part, mask: Array, scope: Scope, query: VectorQuery) -> tuple[Array, Array]:
    """Costs, which fall as rows get better, and row numbers, padded with −1."""
    name, metric, kept = query.index.field, query.index.metric or "", int(mask.sum())
    count, is_whole = min(query.count, kept), kept == len(mask)
    # A FLAT index is only a copy of the vectors, so a proof does not depend on its file.
    index = part.segment.indexes.get(name) if part.segment and query.index.type != "FLAT" else None
    if index is not None and kept > _NARROW_SHARE * len(mask):
        members, costs = index.search(
            query.vectors, count, None if is_whole else mask, dict(query.params)
        )
        return costs**2 if metric == "L2" else costs - (metric == "COSINE"), members
    field = scope.collection.by_name[name]
    vectors = part.directions(field) if metric == "COSINE" else part.vectors(field)
    vectors = vectors if is_whole else vectors.compress(mask, axis=0)
    costs, members = faiss.knn(query.vectors, vectors, count, _METRICS[metric])
    if not is_whole:
        members = np.append(np.flatnonzero(mask), -1)[members]
    return costs if metric == "L2" else -costs, members
