"""Judging a user's own queries, against trec_eval's measures of what the searches return."""

import json

import ir_measures
import numpy as np
import pytest
from ir_measures import RR, R, nDCG

from manifold_milvus import InvalidInputError, ManifoldClient, Snapshot, Sphere, admin, plot
from manifold_milvus.spectral.quality import Judged
from tests import faults, plain
from tests.spectral.test_without_a_build import LENGTHS, VECTORS, owners, topics

QUERIES = topics(24, 2)
DOCS = np.arange(600) // 24 * 12 + np.arange(600) % 12
# A query's topic is relevant, by grades from 1 to 3, and the next topic is judged not to be.
QRELS = {
    query: dict.fromkeys(range((query + 1) % 12, 600, 12), 0)
    | {row: 1 + row // 12 % 3 for row in range(query % 12, 600, 12)}
    for query in range(24)
}
BY_DOC = {query: {int(DOCS[row]): 1 for row in range(query % 12, 600, 12)} for query in range(24)}


def oracle(qrels, hits, limit=10):
    """Each measure for each query that has judgements."""
    judged = {str(q): {str(id_): grade for id_, grade in own.items()} for q, own in qrels.items()}
    run = {
        str(query): {str(id_): -float(rank) for rank, id_ in enumerate(own[:limit])}
        for query, own in enumerate(hits)
    }
    measures = {nDCG @ limit: "ndcg", R @ limit: "recall", RR: "mrr"}
    found = {name: {} for name in measures.values()}
    for line in ir_measures.iter_calc(list(measures), judged, run):
        found[measures[line.measure]][int(line.query_id)] = 100 * line.value
    return found


def expected(qrels, hits, limit=10):
    found = oracle(qrels, hits, limit)
    return pytest.approx({name: np.mean([*own.values()]) for name, own in found.items()})


def judge(client, name, data=QUERIES, relevant=QRELS, **options):
    return admin.evaluate(client, name, data=data, relevant=relevant, **options)["relevance"]


def owners_hits(client, name, limit=10, **options):
    found = client.milvus.search(
        name, QUERIES.tolist(), limit=limit, consistency_level="Strong", **options
    )
    return [[hit["id"] for hit in hits] for hits in found]


def docs(results):
    return [[hit["entity"]["doc"] for hit in hits] for hits in results]


@pytest.mark.parametrize("limit", [1, 5, 10, 100])
def test_each_measure_is_that_of_trec_eval(rng, limit):
    qrels = {
        query: {int(id_): int(rng.integers(4)) for id_ in rng.choice(50, rng.integers(1, 30))}
        for query in range(200)
    } | {0: {3: 0}}
    hits = [rng.permutation(50)[: rng.integers(40)] for _ in qrels]
    grades = [{str(id_): grade for id_, grade in own.items() if grade} for own in qrels.values()]
    measures = Judged.by_grades(hits, grades, limit).measures
    for found, wanted in zip(measures, oracle(qrels, hits, limit).values(), strict=True):
        assert dict(enumerate(found)) == pytest.approx(wanted)


@pytest.mark.parametrize("metric", ["IP", "COSINE", "L2"])
def test_the_baseline_is_the_owners_search_and_nothing_is_stored(client, name, metric):
    owners(client, name, metric, vectors=VECTORS * LENGTHS)
    verbs = []
    with faults.intercepted(lambda verb, send: verbs.append(verb) or send()):
        report = admin.evaluate(client, name, data=QUERIES, relevant=QRELS)
    found = json.loads(json.dumps(report))["relevance"]
    assert found["plain"] == expected(QRELS, owners_hits(client, name))
    assert found["spectral"] == expected(QRELS, client.search(name, QUERIES, rerank="spectral").ids)
    assert [line["ranking"] for line in found["rankings"]] == ["plain", "local"]
    assert report["recommendation"] == found["summary"]
    assert set(verbs) <= faults.READS


@pytest.mark.parametrize("metric", ["IP", "COSINE"])
@pytest.mark.parametrize("group", [None, "doc"])
def test_judging_reads_no_whole_collection(client, name, monkeypatch, metric, group):
    owners(client, name, metric, vectors=VECTORS * LENGTHS)
    few = {query: dict(list(own.items())[-3:]) for query, own in BY_DOC.items()}
    client.count(name)
    engine, scanned = type(client.catalog.engine), [0]
    scan = engine.scan

    def counted(*arguments, **options):
        rows = scan(*arguments, **options)
        scanned.append(len(rows["id"]))
        return rows

    monkeypatch.setattr(engine, "scan", counted)
    assert judge(client, name, relevant=few, group_by_field=group)["queries"] == 24
    assert max(scanned) <= 72


@pytest.mark.parametrize("metric", ["IP", "COSINE", "L2"])
def test_recall_is_measured_on_request_whatever_the_owner_stores(lite, metric):
    owners(lite, "c", metric, vectors=np.vstack([VECTORS[:-1] * LENGTHS[:-1], np.zeros(16)]))
    with pytest.raises(InvalidInputError, match="queries=50"):
        plot.recall(admin.evaluate(lite, "c", data=QUERIES, relevant=QRELS))
    assert admin.evaluate(lite, "c")["searches"][-1]["recall"] == 1
    assert admin.evaluate(lite, "c", queries=600)["searches"][-1]["recall"] == 1


def test_what_cannot_be_judged_is_counted(lite):
    owners(lite, "c")
    qrels = QRELS | {0: {3: 0}, 1: QRELS[1] | {999: 3, "text": 1, 2**70: 1}}
    del qrels[5]
    found = judge(lite, "c", relevant=qrels)
    assert found["plain"] == expected(qrels, owners_hits(lite, "c"))
    assert (found["queries"], found["unjudged"], found["unstored"]) == (23, 1, 3)
    assert "which are left out: 1." in found["summary"]
    assert "which count as missed: 3." in found["summary"]


def test_queries_and_rows_may_have_names(client, name):
    client.create_collection(name, Sphere(n=16), id_type=str)
    client.insert(name, VECTORS, [f"d{row}" for row in range(600)])
    qrels = {f"q{n}": {f"d{row}": grade for row, grade in own.items()} for n, own in QRELS.items()}
    sample = {f"q{n}": QUERIES[n] for n in (7, 3, 5)} | {"row": VECTORS[0]}
    found = judge(client, name, sample, qrels | {"row": ["d12"]}, queries=0)
    hits = np.argsort(-np.vstack([QUERIES, VECTORS[0]]) @ VECTORS.T).tolist()
    hits[24].remove(0)
    assert found["plain"] == expected({n: QRELS[n] for n in (7, 3, 5)} | {24: {12: 1}}, hits)
    with pytest.raises(InvalidInputError, match=r"names the query 'q0'.*data=\{name: point\}"):
        judge(client, name, QUERIES, qrels)


@pytest.mark.parametrize("is_built", [False, True])
def test_a_users_ranking_is_compared_with_its_reranking(client, name, rng, is_built):
    owners(client, name)
    if is_built:
        client.build_spectral(name, rank=16)
    run = np.argsort(-QUERIES @ VECTORS.T + 0.2 * rng.normal(size=(24, 600)))[:, :120].tolist()
    run[3] = []
    scored = {n: {id_: -ids.index(id_) for id_ in sorted(ids)} for n, ids in enumerate(run) if ids}
    scored[0][999] = 1
    found = judge(client, name, ranking=scored)
    assert found["plain"] == expected(QRELS, run)
    assert found["spectral"] == expected(QRELS, client.rerank(name, QUERIES, run, "spectral").ids)
    assert (found["unranked"], found["unstored_hits"], found["helps"]) == (1, 1, True)
    assert found["rankings"][0]["ms_per_query"] is None


@pytest.mark.parametrize("metric", ["IP", "COSINE"])
def test_documents_are_judged_by_their_chunks(client, name, metric):
    owners(client, name, metric, vectors=VECTORS * LENGTHS)
    chunks = owners_hits(client, name, 100)
    first = [list(dict.fromkeys(DOCS[own].tolist())) for own in chunks]
    qrels, options = BY_DOC | {0: BY_DOC[0] | {"none": 1}}, {"group_by_field": "doc", "limit": 30}
    found = judge(client, name, relevant=qrels, **options)
    searched = client.search(name, QUERIES, rerank="spectral", **options)
    assert found["plain"] == expected(qrels, first, 30)
    assert found["spectral"] == expected(qrels, docs(searched), 30)
    assert found["unstored"] == 1

    found = judge(client, name, relevant=qrels, ranking=chunks, **options)
    reranked = client.rerank(name, QUERIES, chunks, "spectral", **options)
    assert found["plain"] == expected(qrels, first, 30)
    assert found["spectral"] == expected(qrels, docs(reranked), 30)


def test_documents_may_be_named_in_a_declared_field(client, name):
    plain.create(client.milvus, name, 16, "COSINE", doc=8)
    plain.insert(client.milvus, name, VECTORS, doc=list(map(str, DOCS)))
    found = judge(client, name, relevant=BY_DOC, group_by_field="doc")
    assert found["plain"] == expected(
        BY_DOC, docs(client.search(name, QUERIES, group_by_field="doc"))
    )
    assert found["unstored"] == 0


def test_a_filter_restricts_each_query(client, name):
    owners(client, name)
    found = judge(client, name, filter="id < {end}", filter_params={"end": 300})
    assert found["plain"] == expected(QRELS, owners_hits(client, name, filter="id < 300"))
    assert found["unstored"] == 24 * 25

    qrels = {query: own for query, own in QRELS.items() if query != 2}
    options = {"filter": "id < {end}", "filter_params": [{"end": 25 * n + 20} for n in range(24)]}
    found = judge(client, name, relevant=qrels, **options)
    reranked = client.search(name, QUERIES, rerank="spectral", **options)
    assert found["spectral"] == expected(qrels, reranked.ids)


@pytest.mark.parametrize("metric", ["IP", "COSINE", "L2"])
def test_a_stored_row_does_not_find_itself(client, name, metric):
    vectors = VECTORS * LENGTHS
    owners(client, name, metric, vectors=vectors)
    queries = np.vstack([vectors[:12].astype("f2"), QUERIES[12:]])
    qrels = {n: {row: g for row, g in own.items() if row != n} for n, own in QRELS.items()}
    run = client.milvus.search(name, queries.tolist(), limit=40, consistency_level="Strong")
    others = [
        [hit["id"] for hit in hits if hit["id"] != n or n >= 12] for n, hits in enumerate(run)
    ]
    for ranking in (None, run):
        found = judge(client, name, queries, qrels, ranking=ranking)
        assert (found["own_rows"], found["plain"]) == (12, expected(qrels, others))
    assert judge(client, name, queries)["own_rows"] == 0  # there each is judged to answer itself
    assert judge(client, name, queries, BY_DOC, group_by_field="doc")["own_rows"] == 12


def test_a_query_that_was_embedded_anew_is_known_by_its_name(lite):
    owners(lite, "c")
    queries = {row: VECTORS[row] + 0.01 for row in range(12)}
    qrels = {row: range(row + 12, 600, 12) for row in queries}
    assert judge(lite, "c", queries, qrels)["own_rows"] == 12


def test_both_graphs_are_compared_and_the_worst_losses_listed(lite):
    owners(lite, "c")
    lite.build_spectral("c", rank=16)
    found = judge(lite, "c")
    hits = {
        by: lite.search("c", QUERIES, rerank=by).ids for by in ("geodesic", "spectral", "local")
    }
    for line, own in zip(found["rankings"], hits.values(), strict=True):
        assert {name: line[name] for name in found["plain"]} == expected(QRELS, own)
        assert line["ms_per_query"] > 0
    assert "The build's graph gives" in found["summary"]

    before, after = (oracle(QRELS, hits[by])["ndcg"] for by in ("geodesic", "spectral"))
    losers = sorted(
        (n for n in before if after[n] < before[n] - 1e-9), key=lambda n: after[n] - before[n]
    )
    assert losers
    assert found["losses"] == [
        pytest.approx({"query": n, "plain": before[n], "spectral": after[n]}) for n in losers[:10]
    ]


def test_a_build_that_is_lost_is_not_compared(lite, lite_uri, tmp_path, monkeypatch):
    owners(lite, "c")
    lite.build_spectral("c", rank=16)
    (table,) = set(lite.milvus.list_collections()) - {"c"}
    lite.milvus.drop_collection(table)
    monkeypatch.setenv("MANIFOLD_MILVUS_CACHE", str(tmp_path / "empty"))
    with ManifoldClient(lite_uri) as reader:
        assert [line["ranking"] for line in judge(reader, "c")["rankings"]] == ["plain", "local"]


def test_ids_that_do_not_line_up_give_no_advice(lite, rng):
    owners(lite, "c")
    shuffled = rng.permutation(600)
    for options in (
        {"relevant": {n: shuffled[n % 12 :: 12] for n in range(24)}},
        {"data": QUERIES[::-1]},
        {"relevant": {n: [f"d{row}" for row in own] for n, own in QRELS.items()}},
        {"relevant": [[1000 + n] for n in range(24)], "ranking": [[1000 + n] for n in range(24)]},
    ):
        report = admin.evaluate(lite, "c", **{"data": QUERIES, "relevant": QRELS} | options)
        assert report["relevance"]["helps"] is None
        assert report["recommendation"].startswith("The ids seem not to match")
        assert "spectral" not in report["recommendation"]
    with pytest.raises(InvalidInputError, match="seem not to match"):
        lite.build_spectral("c", data=QUERIES[::-1], relevant=QRELS)


def test_ids_that_are_off_by_one_are_noticed_although_they_beat_chance(lite):
    rows = np.argsort(DOCS, kind="stable")  # so that a document's two chunks lie side by side
    owners(lite, "c", vectors=VECTORS[rows])
    nearest = lite.search("c", QUERIES, limit=30).ids
    assert "with +1 added" in judge(lite, "c", relevant=nearest + 1)["summary"]
    assert (
        "-1 added to each query's" in judge(lite, "c", np.roll(QUERIES, 1, 0), nearest)["summary"]
    )
    assert judge(lite, "c", relevant=nearest)["helps"] is False


def test_rows_that_answer_every_query_do_not_hide_a_mismatch(lite):
    owners(lite, "c")
    relevant = [[0, 500 + n, 530 + n, 560 + n] for n in range(24)]
    run = [[*range(1, 5), 0, *range(5, 10)]] * 24
    assert judge(lite, "c", relevant=relevant, ranking=run)["helps"] is None


def test_two_queries_are_enough_to_tell_that_the_ids_match(lite):
    owners(lite, "c")
    assert judge(lite, "c", QUERIES[:2], [QRELS[0], QRELS[1]])["helps"] is not None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranking": [[1]]}, "give data and relevant too"),
        ({"filter": "id > 1"}, "give data and relevant too"),
        ({"group_by_field": "doc"}, "give data and relevant too"),
        ({"data": QUERIES}, "give both"),
        ({"data": QUERIES, "relevant": [[1]]}, "1 lists of ids for 24"),
        ({"data": QUERIES, "relevant": {n + 1: [n] for n in range(24)}}, "names the query '24'"),
        ({"data": QUERIES, "relevant": [{1: 0}] * 24}, "no id is relevant"),
        ({"data": QUERIES, "relevant": QRELS, "group_by_field": "dok"}, "no row has the key"),
        ({"data": QUERIES, "relevant": QRELS, "filter": ["id > 1"]}, "1 filters for 24"),
    ],
)
def test_an_argument_is_honoured_or_refused(lite, options, message):
    owners(lite, "c")
    with pytest.raises(InvalidInputError, match=message):
        admin.evaluate(lite, "c", **options)


def test_a_build_is_tuned_on_the_same_forms_and_the_same_baseline(lite, tmp_path):
    owners(lite, "c", "IP", vectors=VECTORS * LENGTHS)
    lines = (f"{n} 0 {row} {grade}\n" for n, own in QRELS.items() for row, grade in own.items())
    (tmp_path / "qrels").write_text("".join(lines))
    named = dict(reversed(list(enumerate(QUERIES))))
    for report in (
        lite.build_spectral("c", 16, data=named, relevant=tmp_path / "qrels"),
        lite.snapshot("c").build_spectral(16, data=QUERIES, relevant=QRELS),
    ):
        assert report["relevance"]["plain"] == expected(QRELS, owners_hits(lite, "c"))


def test_tuning_on_one_setting_reports_what_its_searches_give():
    local = Snapshot.of(Sphere(n=16), VECTORS)
    report = local.build_spectral(16, alpha=0.9, neighbours=10, data=QUERIES, relevant=QRELS)
    hits = local.search(QUERIES, rerank="spectral").ids
    assert report["relevance"]["spectral"] == expected(QRELS, hits)


def test_short_lists_are_not_taken_for_ids_that_do_not_match(lite):
    owners(lite, "c")
    filters = [f"id in [{n % 12}, {n % 12 + 12}]" for n in range(23)] + [""]
    assert judge(lite, "c", filter=filters)["helps"] is False


def test_the_shortlists_graph_is_advised_where_only_it_helps(lite):
    owners(lite, "c")
    lite.build_spectral("c", rank=16, nearest_weight=1e6, alpha=0.01)
    found = judge(lite, "c", relevant=lite.search("c", QUERIES, rerank="local").ids)
    assert found["summary"].startswith('Switch rerank="local" on')
    assert not found["helps"]
