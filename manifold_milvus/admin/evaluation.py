"""Evaluating a collection: its spectral ranking, and its search against brute force."""

import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.adapters import LogMapAdapter, fit_adapter
from manifold_milvus.adapters.embedding import EmbeddingAdapter
from manifold_milvus.adapters.factors import FactorsAdapter
from manifold_milvus.adapters.fitting import geodesics_needed, sample_size
from manifold_milvus.admin.judged_files import named_queries
from manifold_milvus.admin.relevance import on_labels, on_queries
from manifold_milvus.arrays import Array, blocks, norms
from manifold_milvus.client import ManifoldClient
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.formats import ReadOptions
from manifold_milvus.reports import Evaluation, Relevance, Trial, _Drift
from manifold_milvus.search.batch import Batch
from manifold_milvus.search.projection import Projection
from manifold_milvus.search.request import FilterParams, Filters, Request, Wanted, whole_number
from manifold_milvus.spectral.judgements import Judgements
from manifold_milvus.store import builds
from manifold_milvus.store.collection import Collection

_USUAL_QUERIES = 50
_GOOD_RECALL = 0.99
_WORTH_A_REINDEX = 1.5
_LARGE_COLLECTION = 200_000


def evaluate(
    client: ManifoldClient,
    name: str,
    *,
    limit: int = 10,
    queries: int | None = None,
    label: str | None = None,
    data: ArrayLike | Mapping[Any, ArrayLike] | os.PathLike[str] | None = None,
    relevant: Any = None,
    ranking: Any = None,
    group_by_field: str | None = None,
    filter: Filters = "",
    filter_params: FilterParams = None,
) -> Evaluation:
    """Judge spectral ranking on your own queries, measure search against brute force, and advise.

    It needs three or more rows, and judgements for two or more of any queries that you give.

    Parameters
    ----------
    queries : int, optional
        How many random rows to search from for the comparison with brute force, which reads every
        row. By default 50, but 0 if ``data`` is given for a collection that someone else made.
    label : str, optional
        A key of classes, to judge spectral ranking by. By default, the build's own.
    data : array_like, shape (n_queries, *point_shape), dict by name, or path, optional
        Your own queries, to judge spectral ranking by.
    relevant : list, dict, table or path, optional
        Their judgements: a list of ids for each query, ``{query: ids}``, ``{query: {id: grade}}``,
        or a table or a file of them, such as TREC qrels.
    ranking : list, dict, table or path, optional
        Your own hits for each query, in the same forms or as a TREC run. They are compared with
        their spectral reranking. By default, the collection's own search is the baseline.
    group_by_field : str, optional
        The key whose values the judgements name, such as the document of each chunk.
    filter, filter_params : optional
        For your queries, as in ``search``.
    """
    collection, count = client.catalog.run(name, lambda found: (found, found.count()))
    if count < 3:
        raise InvalidInputError(f"{name!r} has {count} rows, and an evaluation needs 3 or more")
    wanted = Wanted.of(whole_number("limit", limit), group_by=group_by_field)
    has_queries = data is not None or relevant is not None
    if queries is None:
        queries = 0 if has_queries and collection.is_attached else _USUAL_QUERIES
    queries = min(whole_number("queries", queries, least=0), count)

    relevance = None
    if has_queries:
        if isinstance(data, str | os.PathLike):
            data = named_queries(collection, data, ReadOptions())
        key = collection.description.key.name
        judgements = Judgements.of(collection.manifold, data, relevant, ranking, key)
        request = Request.of(wanted, None, filter, filter_params)
        relevance = collection.run(lambda current: on_queries(current, judgements, request))
    elif any(given is not None for given in (ranking, group_by_field, filter_params)) or filter:
        raise InvalidInputError(
            "a ranking, a field to group by and a filter apply to your own queries; give data and "
            "relevant too"
        )
    limit = min(wanted.limit, count - 1)
    report: Evaluation = {
        "collection": name,
        "count": count,
        "limit": limit,
        "queries": queries,
        "searches": _searches(client, collection, count, queries, limit) if queries else [],
        **(_drift(collection) if queries and not collection.is_attached else _no_drift(collection)),
        "spectral": _spectral_verdict(client, collection, label, relevance),
        "relevance": relevance,
        "recommendation": "",
    }
    report["recommendation"] = _recommend(collection, report)
    return report


def _searches(
    client: ManifoldClient, collection: Collection, count: int, queries: int, limit: int
) -> list[Trial]:
    """Each way to search, from some random rows."""
    own_name = collection.name  # an alias may move meanwhile
    most = collection.engine.capabilities.most_hits
    query_rows = collection.sample(queries)
    # An index's own scores give distances to float32's precision.
    slack = 1e-5 if collection.adapter.has_true_scores else 1e-9
    kth = _brute_force(collection, query_rows, limit) * (1 + slack)

    longest = 0 if collection.spec.hashes else min(most, max(count, limit))  # LSH has no shortlist
    shortlists = [limit * 2**n for n in range(7) if limit * 2**n <= longest]
    searches: list[Trial] = []
    for candidates in [*shortlists, None]:
        # One query warms up, so that the time is that of the search alone.
        client.search(own_name, ids=query_rows.ids[:1], limit=limit, candidates=candidates)
        start = time.perf_counter()
        results = client.search(own_name, ids=query_rows.ids, limit=limit, candidates=candidates)
        seconds = time.perf_counter() - start
        # By distance, so that either of two tied rows counts.
        found = [np.sum(row <= bound) for row, bound in zip(results.distances, kth, strict=True)]
        searches.append(
            {
                "candidates": candidates,
                "recall": float(np.mean(found) / limit),
                "certified": float(results.certified.mean()),
                "geodesics": float(results.n_geodesics.mean()),
                "ms_per_query": 1e3 * seconds / len(query_rows),
            }
        )
    return searches


def _brute_force(collection: Collection, query_rows: Batch, limit: int) -> Array:
    """Each probe's distance to its ``limit``-th neighbour, streaming every row past it."""
    manifold, best = collection.manifold, np.full((len(query_rows), limit), np.inf)
    queries = manifold.canonical(query_rows.points)
    for rows in collection.pages(Projection(point=True), task="brute force"):
        batch = collection.layout.batch(rows)
        points = manifold.canonical(batch.points)
        for part in blocks(len(queries), len(points)):
            first, second = np.mgrid[part, : len(points)].reshape(2, -1)
            distances = manifold.pair_distances(queries, first, points, second)
            distances[query_rows.ids[first] == batch.ids[second]] = np.inf
            rivals = np.hstack([best[part], distances.reshape(-1, len(points))])
            best[part] = np.sort(rivals)[:, :limit]
    return best[:, -1]


def _spectral_verdict(
    client: ManifoldClient, collection: Collection, label: str | None, relevance: Relevance | None
) -> dict[str, Any] | None:
    if relevance and label is None:
        return {"helps": relevance["helps"], "summary": relevance["summary"]}
    settings = builds.settings(collection)
    if label := label or (settings.options.label if settings else None):
        return dict(on_labels(client, collection, label))
    if settings is None:
        return None
    summary = (
        "Whether spectral ranking helps cannot be told from the rows alone; give your own queries "
        "with their relevant ids."
    )
    return {"helps": None, "summary": summary}


def _no_drift(collection: Collection) -> _Drift:
    name = collection.adapter.name
    return {"pole_drift": 0.0, "vector": name, "refitted_vector": name, "sample_geodesics": {}}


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
    costs, advice = report["sample_geodesics"], []
    if verdict := report["relevance"] or report["spectral"]:
        advice.append(verdict["summary"])
    if not report["searches"]:
        return " ".join(advice) or "Nothing was measured."
    *fixed, default = report["searches"]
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
