"""Judging spectral ranking against a baseline, on a user's queries or on labelled rows."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from manifold_milvus.admin.trials import QueryTrial, field, rows_named
from manifold_milvus.arrays import Array, draw
from manifold_milvus.client import ManifoldClient
from manifold_milvus.reports import Comparison, Gain
from manifold_milvus.search.groups import Groups
from manifold_milvus.search.ids import ID
from manifold_milvus.search.projection import NO_FIELDS, Projection, Record
from manifold_milvus.search.request import UNLIMITED, Request, Wanted
from manifold_milvus.search.source import require_group_key
from manifold_milvus.spectral import quality
from manifold_milvus.spectral.baseline import Baseline, lists_of, own_rows
from manifold_milvus.spectral.judgements import Judgements, typed
from manifold_milvus.spectral.local import SHORTLIST
from manifold_milvus.spectral.pairs import Scored
from manifold_milvus.spectral.quality import Judged
from manifold_milvus.store import builds
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.corpus import StoredCorpus
from manifold_milvus.store.names import SPECTRAL_PROPERTY

_LABELLED_QUERIES = 200
_LISTED_LOSSES = 10
_INSPECTED_QUERIES = 100
# A field is suggested only if its values score above this.
_GOOD_NDCG = 10

# For each relevant id or group of a query, its rows.
Answers = list[list[Record]]


def on_queries(collection: Collection, judgements: Judgements, request: Request) -> Comparison:
    """``request`` has the limit, the key to group by, and the filters of all given queries."""
    trial, limit = _trial(collection, judgements, request), request.wanted.limit
    answers, shares = _stored_answers(trial, judgements.grades)
    trial, counts = _without_own_rows(trial, judgements, answers)
    counts["unjudged"] = judgements.given - len(judgements)
    counts["unstored"] = sum(map(len, judgements.grades)) - sum(map(len, answers))

    hits = {name: trial.hits(name) for name in ("plain", "spectral")}
    if has_build := _has_usable_build(collection):
        hits["local"] = trial.hits("local")
    else:
        hits["local"] = hits.pop("spectral")
    measures = {
        name: Judged.by_grades(own, judgements.grades, limit).measures for name, own in hits.items()
    }
    rankings = {
        name: {"ranking": name, **quality.means(own), "ms_per_query": trial.milliseconds(name)}
        for name, own in measures.items()
    }

    plain, spectral = measures["plain"], measures.get("spectral", measures["local"])
    found = quality.relevance(plain, spectral, limit)
    if cause := quality.mismatch(hits["plain"], judgements.grades, shares):
        remedy = _remedy(trial, judgements.grades, shares)
        found["helps"] = None
        found["summary"] = f"The ids seem not to match: {cause}. {remedy}"
    elif has_build:
        without = quality.relevance(plain, measures["local"], limit, 'rerank="local"')
        if without["helps"] and not found["helps"]:
            found["summary"] = without["summary"]
        found["summary"] += " " + _both_graphs(rankings["spectral"], rankings["local"])
    found["summary"] = " ".join([found["summary"], *quality.notes(counts)])
    losses = _losses(judgements, plain[0], spectral[0])
    return cast(Comparison, {**found, **counts, "rankings": [*rankings.values()], "losses": losses})


def _trial(collection: Collection, judgements: Judgements, request: Request) -> QueryTrial:
    """Where the build has tenants, a query without a filter searches that of its first answer."""
    key, id_type = request.wanted.group_by, collection.spec.id_type
    if key:
        require_group_key(StoredCorpus(collection), key)
    request = request.of_queries(judgements.numbers, judgements.given)
    if judgements.runs is not None:
        runs = [typed(ids, id_type) for ids in judgements.runs]
        return QueryTrial(collection, request, judgements.points, runs)

    if (tenant := _tenant_key(collection)) and not (request.filter or request.filter_params):
        rows = rows_named(
            collection, collection.scope(), set().union(*judgements.grades), key, tenant
        )
        firsts = [next((rows[n][0] for n in own if n in rows), None) for own in judgements.grades]
        request = _within_tenants(request, tenant, firsts)
    return QueryTrial(collection, request, judgements.points)


def _stored_answers(trial: QueryTrial, grades: list[Scored]) -> tuple[list[Answers], Array]:
    """Each query's answers that pass its filter, and their share of all rows that do."""
    collection, request = trial.collection, trial.request
    answers: list[Answers] = [[] for _ in grades]
    shares = np.zeros(len(grades))
    for condition, queries in request.conditions(collection.parse, len(grades)):
        scope, names = collection.scope(condition), set().union(*(grades[n] for n in queries))
        rows = rows_named(collection, scope, names, request.wanted.group_by)
        count = max(collection.count(scope), 1)
        for query in queries:
            answers[query] = [rows[name] for name in grades[query] if name in rows]
            shares[query] = min(sum(map(len, answers[query])) / count, 1)
    return answers, shares


def _without_own_rows(
    trial: QueryTrial, judgements: Judgements, answers: list[Answers]
) -> tuple[QueryTrial, dict[str, int]]:
    """It also counts those rows, and what the user's own ranking lacks."""
    runs = judgements.runs or []
    wanted = Wanted(UNLIMITED if runs else SHORTLIST)
    by_row = replace(trial, request=trial.request._replace(wanted=wanted, projection=NO_FIELDS))
    first = by_row.found_by(Baseline(needs_distances=True))

    def is_answer(query: int, id_: str) -> bool:
        """A relevant document with other rows can be found through those."""
        return any(len(rows) == 1 and str(rows[0][ID]) == id_ for rows in answers[query])

    own = own_rows(judgements, first, is_answer)
    return trial.without(own), {
        "own_rows": len(own),
        "unranked": runs.count([]),
        "unstored_hits": sum(map(len, runs)) - len(first.ids) if runs else 0,
    }


def _has_usable_build(collection: Collection) -> bool:
    """After a spectral search, which notes a build that is lost or that the role may not read."""
    text = collection.properties.get(SPECTRAL_PROPERTY)
    return bool(text) and text != collection.memory.lost_build[0]


def _both_graphs(built: dict[str, Any], local: dict[str, Any]) -> str:
    return (
        f"The build's graph gives {built['ndcg']:.1f} in {built['ms_per_query']:.1f} ms a query, "
        f"and the shortlist's {local['ndcg']:.1f} in {local['ms_per_query']:.1f} ms."
    )


def _remedy(trial: QueryTrial, grades: list[Scored], shares: Array) -> str:
    """It names the field whose values the judgements seem to use, if there is one."""
    some = draw(len(grades), _INSPECTED_QUERIES)
    trial, grades = trial.take(some), [grades[query] for query in some]
    request = trial.request._replace(wanted=Wanted(10), projection=Projection(keys=None))
    found = replace(trial, request=request).found("plain")
    entities = [] if found.entities is None else lists_of(found, found.entities)
    keys = {key for own in entities for row in own for key in row}
    for key in sorted(keys - {trial.request.wanted.group_by}):
        values = [list(dict.fromkeys(str(row.get(key)) for row in own)) for own in entities]
        judged = Judged.by_grades(values, grades, 10)
        if judged.measures[0].mean() > _GOOD_NDCG and judged.beats_chance(shares[some]):
            return (
                f"The judgements fit the field {key!r}: pass it as group_by_field, or --group-by."
            )
    return (
        "Check that the judgements name the queries as data does, and the rows by their ids or by "
        "group_by_field. A ranking must name rows by their ids."
    )


def _losses(judgements: Judgements, plain: Array, spectral: Array) -> list[dict[str, Any]]:
    worst = np.argsort(spectral - plain, kind="stable")[:_LISTED_LOSSES]
    return [
        {"query": judgements.names[n], "plain": float(plain[n]), "spectral": float(spectral[n])}
        for n in worst
        if spectral[n] < plain[n]
    ]


def on_labels(client: ManifoldClient, collection: Collection, label: str) -> Gain:
    """With rows as queries, for which the other rows of their label and tenant are relevant."""
    key = _tenant_key(collection)
    rows = client.query(collection.name, output_fields=[label, key] if key else [label])
    ids, labels = collection.as_ids(row[ID] for row in rows), quality.label_numbers(label, rows)
    tenants = Groups().numbers(row.get(key) if key else None for row in rows)
    asking = np.flatnonzero(labels >= 0)
    asking = asking[draw(len(asking), _LABELLED_QUERIES)]
    wanted = [
        ids[(labels == labels[row]) & (tenants == tenants[row]) & (ids != ids[row])]
        for row in asking
    ]
    depth = quality.judged_depth(labels)
    request = Request(Wanted(depth))
    if key:
        request = _within_tenants(request, key, [rows[row] for row in asking])
    points = StoredCorpus(collection).points_of(ids[asking])
    trial = QueryTrial(collection, request, points, left_out=ids[asking])
    plain, spectral = (Judged.by_ids(trial.hits(by), wanted, depth) for by in ("plain", "spectral"))
    return quality.gain(label, plain.quality, spectral.quality)


def _tenant_key(collection: Collection) -> str | None:
    settings = builds.settings(collection)
    return settings.options.partition_by if settings else None


def _within_tenants(request: Request, key: str, rows: list[Record | None]) -> Request:
    """Each query searches the tenant of its row, or everywhere if it has none."""
    return request._replace(
        filter=[f"{field(key)} == {{tenant}}" if row else "" for row in rows],
        filter_params=[{"tenant": row.get(key, "")} if row else {} for row in rows],
    )
