"""Measuring a collection against brute force, on its own rows."""

import json
import time
from typing import Any

import numpy as np

from manifold_milvus.adapters import LogMapAdapter, fit_adapter
from manifold_milvus.adapters.embedding import EmbeddingAdapter
from manifold_milvus.adapters.factors import FactorsAdapter
from manifold_milvus.adapters.fitting import geodesics_needed, sample_size
from manifold_milvus.arrays import Array, blocks, draw, norms, positions
from manifold_milvus.client import ManifoldClient, spectral
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.progress import progress
from manifold_milvus.reports import Evaluation, Trial, _Drift
from manifold_milvus.search.batch import Batch
from manifold_milvus.search.ids import ID
from manifold_milvus.search.projection import Projection
from manifold_milvus.search.source import Groups, whole_number
from manifold_milvus.spectral.index import Quality
from manifold_milvus.spectral.quality import judged_depth, label_numbers, quality, verdict
from manifold_milvus.spectral.report import gain
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.spectral import table_in_service

_LABELLED_QUERIES = 200
_GOOD_RECALL = 0.99
_WORTH_A_REINDEX = 1.5
_LARGE_COLLECTION = 200_000


def evaluate(
    client: ManifoldClient,
    name: str,
    *,
    limit: int = 10,
    queries: int = 50,
    label: str | None = None,
) -> Evaluation:
    """Measure recall, geodesics and latency against brute force, and recommend.

    Parameters
    ----------
    client : ManifoldClient
        An open client.
    name : str
        The collection's name, or an alias.
    limit : int, default 10
        How many hits a query.
    queries : int, default 50
        How many random rows to search from, each left out of its own result.
    label : str, optional
        A key of classes, to judge spectral ranking by. By default, the build's own.

    Returns
    -------
    Evaluation
        With a ``recommendation`` in words.

    Raises
    ------
    InvalidInputError
        If there are fewer than three rows.
    """
    collection, count = client.catalog.run(name, lambda found: (found, found.count()))
    own_name = collection.name  # an alias may move meanwhile
    most = collection.engine.capabilities.most_hits
    if count < 3:
        raise InvalidInputError(f"{name!r} has {count} rows, and an evaluation needs 3 or more")
    limit = min(whole_number("limit", limit), count - 1)
    probes = collection.sample(whole_number("queries", queries))
    kth = _brute_force(collection, probes, limit)

    shortlists = [n for n in limit * 2 ** np.arange(7) if n <= min(most, max(count, limit))]
    searches: list[Trial] = []
    for candidates in [*([] if collection.spec.hashes else map(int, shortlists)), None]:
        client.search(own_name, ids=probes.ids[:1], limit=limit, candidates=candidates)
        start = time.perf_counter()
        results = client.search(own_name, ids=probes.ids, limit=limit, candidates=candidates)
        seconds = time.perf_counter() - start
        # By distance, so that either of two tied rows counts.
        found = [
            np.sum(row <= bound * (1 + 1e-9))
            for row, bound in zip(results.distances, kth, strict=True)
        ]
        searches.append(
            {
                "candidates": candidates,
                "recall": float(np.mean(found) / limit),
                "certified": float(results.certified.mean()),
                "geodesics": float(results.n_geodesics.mean()),
                "ms_per_query": 1e3 * seconds / len(probes),
            }
        )
    report: Evaluation = {
        "collection": name,
        "count": count,
        "limit": limit,
        "queries": len(probes),
        "searches": searches,
        **_drift(collection),
        "spectral": _spectral_gain(client, collection, label),
        "recommendation": "",
    }
    report["recommendation"] = _recommend(collection, report)
    return report


def _brute_force(collection: Collection, probes: Batch, limit: int) -> Array:
    """Each probe's distance to its ``limit``-th neighbour, streaming every row past it."""
    manifold, best = collection.manifold, np.full((len(probes), limit), np.inf)
    queries = manifold.canonical(probes.points)
    with progress("brute force", collection.count()) as advance:
        for rows in collection.pages(Projection(point=True)):
            batch = collection.layout.batch(rows)
            points = manifold.canonical(batch.points)
            for part in blocks(len(queries), len(points)):
                first, second = np.mgrid[part, : len(points)].reshape(2, -1)
                distances = manifold.pair_distances(queries, first, points, second)
                distances[probes.ids[first] == batch.ids[second]] = np.inf
                rivals = np.hstack([best[part], distances.reshape(-1, len(points))])
                best[part] = np.sort(rivals)[:, :limit]
            advance(len(batch))
    return best[:, -1]


def _spectral_gain(
    client: ManifoldClient, collection: Collection, label: str | None
) -> dict[str, Any] | None:
    if label is None and not table_in_service(collection.properties):
        return None
    options = spectral.following(collection).view.index.settings.options
    if (label := label or options.label) is None:
        return {"helps": None, "summary": "Give a label to learn whether spectral ranking helps."}
    name, tenant_key = collection.name, options.partition_by
    rows = client.query(name, output_fields=[label, *filter(None, [tenant_key])])
    ids, labels = collection.as_ids(row[ID] for row in rows), label_numbers(label, rows)
    tenants = np.fromiter(map(Groups().number, (row.get(tenant_key or "") for row in rows)), int)
    asking = np.flatnonzero(labels >= 0)
    asking, depth = asking[draw(len(asking), _LABELLED_QUERIES)], judged_depth(labels)
    relevant = np.array(
        [np.sum((labels == labels[row]) & (tenants == tenants[row])) - 1 for row in asking]
    )
    scope: dict[str, Any] = {}
    if tenant_key:
        params = [{"tenant": rows[row].get(tenant_key, "")} for row in asking]
        scope = {
            "filter": f"$meta[{json.dumps(tenant_key)}] == {{tenant}}",
            "filter_params": params,
        }

    def judged(method: Any) -> Quality:
        results = client.search(name, ids=ids[asking], limit=depth, rerank=method, **scope)
        table = np.full((len(asking), depth), -1)
        for line, found in zip(table, results.ids, strict=True):
            line[: len(found)] = np.append(labels, -1)[positions(ids, found)]
        return quality(table, labels[asking], relevant, depth)

    plain, ranked = judged("geodesic"), judged("spectral")
    return {**gain(label, plain, ranked), "summary": verdict(plain, ranked)}


def _drift(collection: Collection) -> _Drift:
    """How far the mean vector is from the pole, in spreads, and what a refit would save."""
    manifold, current = collection.manifold, collection.spec.adapter
    sample = collection.sample(sample_size(manifold.point_shape)).points
    points = manifold.canonical(sample)
    vectors = current.encode_canonical(points)
    mean = vectors.mean(axis=0)
    if isinstance(current, LogMapAdapter) and current.coordinates:
        vectors, mean = vectors[:, :-1], mean[:-1]  # a residual's norm never averages out
    spread = np.sqrt(np.mean(norms(vectors - mean) ** 2))
    has_pole = isinstance(current, LogMapAdapter | EmbeddingAdapter | FactorsAdapter)
    refitted, _ = fit_adapter(manifold, sample, use=collection.index.use)
    costs = geodesics_needed({"current": current, "refitted": refitted}, points)
    return {
        "pole_drift": float(np.linalg.norm(mean) / spread) if spread and has_pole else 0.0,
        "vector": current.name,
        "refitted_vector": refitted.name,
        "sample_geodesics": costs,
    }


def _recommend(collection: Collection, report: Evaluation) -> str:
    *fixed, default = report["searches"]
    costs, advice = report["sample_geodesics"], []
    if report["spectral"] and report["spectral"]["helps"] is False:
        advice.append(report["spectral"]["summary"])
    if collection.is_attached:  # its index is its owner's to change
        if default["recall"] < _GOOD_RECALL:
            advice.append(f"The index finds only {default['recall']:.1%}; raise search_params.")
        return " ".join(advice) or "Keep the defaults: the index suits the data."
    if costs["current"] > _WORTH_A_REINDEX * costs["refitted"]:
        advice.append(
            f"Run reindex: on a sample, a refitted {report['refitted_vector']} vector needs "
            f"{costs['refitted']:.0f} geodesics a query in place of {costs['current']:.0f}."
        )
    if default["recall"] < _GOOD_RECALL:
        advice.append(
            f"The index finds only {default['recall']:.1%}; run set-index FLAT for exact answers."
        )
    elif collection.is_exact and report["count"] > _LARGE_COLLECTION:
        advice.append("At this size, set-index HNSW is much faster, but gives up the proof.")
    enough = next((line for line in fixed if line["recall"] >= _GOOD_RECALL), None)
    if enough and default["geodesics"] > 2 * enough["geodesics"]:
        advice.append(
            f"Without a proof, candidates={enough['candidates']} finds {enough['recall']:.1%} with "
            f"{enough['geodesics']:.0f} geodesics in place of {default['geodesics']:.0f}."
        )
    return " ".join(advice) or "Keep the defaults: the pole and the index suit the data."
