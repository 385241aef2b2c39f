"""Judgements and runs in every form, and the files that people give to evaluate."""

import json
from pathlib import Path

import ir_measures
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from manifold_milvus import InvalidInputError, ManifoldClient, cli
from manifold_milvus.spectral.pairs import read_pairs

SAMPLES = Path(__file__).parent / "judged"
GRADES = {"q1": {"7": 2, "d,8": 0}, "q2": {"007": 1, "9": -1}}
ROWS = [(query, id_, grade) for query, own in GRADES.items() for id_, grade in own.items()]
FRAME = pd.DataFrame(ROWS, columns=["query_id", "doc_id", "relevance"])
QRELS = {
    "trec": "q1 0 7 2\nq1 0 d,8 0\nq2 0 007 1\nq2 0 9 -1\n",
    "tabs and spaces.txt": "q1\tQ0 7  2\nq1\tQ0 d,8  0\n\nq2\tQ0 007  1 \nq2\tQ0 9 -1",
    "beir.tsv": "query-id\tcorpus-id\tscore\nq1\t7\t2\nq1\td,8\t0\nq2\t007\t1\nq2\t9\t-1\n",
    "bare.tsv": "q1\t7\t2\nq1\td,8\t0\nq2\t007\t1\nq2\t9\t-1\n",
    "pandas.csv": FRAME.to_csv(),
    "german.CSV": "Grade;Doc ID;QID\n2,0;7;q1\n0,0;d,8;q1\n1,0;007;q2\n-1,0;9;q2\n",
    "titled.csv": "Judged in May\n\n" + FRAME.assign(note="a b", query="why?").to_csv(index=False),
    "object.json": json.dumps(GRADES, indent=1),
    "quoted.jsonl": FRAME.astype(str).to_json(orient="records", lines=True),
    "records.json": FRAME.to_json(orient="records"),
    "records.jsonl": FRAME.to_json(orient="records", lines=True),
}
ORDER = {"q1": ["7", "5", "6"], "q2": ["9", "8"]}
RUNS = {
    "trec": "q2 Q0 8 2 -3 x\nq1 Q0 6 3 1e-3 x\nq1 Q0 7 1 9.5 x\nq1 Q0 5 2 2 x\nq2 Q0 9 1 -1 x\n",
    "no ranks": "q1 Q0 6 0 1 x\nq1 Q0 5 0 2 x\nq1 Q0 7 0 3 x\nq2 Q0 8 0 1 x\nq2 Q0 9 0 2 x\n",
    "ties": "q1 Q0 6 3 1 x\nq1 Q0 5 2 1 x\nq1 Q0 7 1 1 x\nq2 Q0 9 1 1 x\nq2 Q0 8 2 1 x\n",
    "marco.tsv": "q1\t7\t1\nq1\t5\t2\nq1\t6\t3\nq2\t9\t1\nq2\t8\t2\n",
    "scores.tsv": "q1\t5\t0.5\nq1\t7\t0.9\nq1\t6\t0.1\nq2\t9\t2\nq2\t8\t1\n",
    "lines.csv": "query,id,distance\nq1,7,.1\nq1,5,.2\nq1,7,.3\nq1,6,.4\nq2,9,.1\nq2,8,.2\n",
    "ranks.csv": "rank,qid,pid\n10,q1,6\n2,q1,5\n1,q1,7\n1,q2,9\n2,q2,8\n",
    "lists.json": json.dumps({"q1": [7, 5, 6], "q2": [9, 8]}),
    "scores.json": json.dumps({"q1": {"6": 0, "7": 2, "5": 1}, "q2": {"8": -2, "9": -1}}),
}
REFUSED = {
    "cannot be read as a .json": ("relevant", "a.json", "["),
    "a list of ids for each query": ("relevant", "a.json", "1"),
    "for the query '0', 'yes' is no grade": ("relevant", "a.json", '{"0": {"1": "yes"}}'),
    "for the query 1, 2.5 is no id": ("relevant", "a.json", "[[1], [2.5]]"),
    "in row 1 of 'rel', nan is no grade": ("relevant", "a.csv", "qid,id,rel\n0,1,1\n0,2,NA"),
    "line 3 has no id": ("relevant", "a.csv", "query,id\n0,1\n0"),
    "line 3 lacks a number": ("relevant", "a.csv", "query,id,grade\n0,1,1\n0,2,\n1,2,1"),
    "line 2 has 'high'": ("relevant", "a.csv", "query,id,grade\n0,1,high\n0,2,1"),
    "the column 'wrong', which may say": ("relevant", "a.csv", "query,id,wrong\n0,1,1"),
    "keep only one": ("relevant", "a.csv", "query,doc_id,chunk_id\n0,1,1"),
    "grades the id '1' twice": ("relevant", "a.trec", "0 0 1 1\n0 0 1 0"),
    "is not TREC qrels": ("relevant", "a.trec", RUNS["trec"]),
    "is not a TREC run": ("ranking", "a.trec", QRELS["trec"]),
    "scores that rise": ("ranking", "a.trec", "0 Q0 1 1 0.1 l2\n0 Q0 2 2 0.2 l2"),
    "is empty": ("relevant", "a.csv", ""),
}


def order(pairs):
    return {query: sorted(own, key=own.get, reverse=True) for query, own in pairs.items()}


@pytest.fixture(params=[("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")], ids=str)
def saved(request, tmp_path):
    def save(name, text):
        (tmp_path / name).write_text(text, request.param[0], newline=request.param[1])
        return tmp_path / name

    return save


@pytest.mark.parametrize("name", QRELS)
def test_a_file_of_judgements(saved, name):
    assert read_pairs(saved(name, QRELS[name]), "relevant") == GRADES


@pytest.mark.parametrize("name", RUNS)
def test_a_file_of_hits(saved, name):
    assert order(read_pairs(saved(name, RUNS[name]), "ranking")) == ORDER


def test_tables_and_records(tmp_path):
    FRAME.to_parquet(tmp_path / "a.parquet")
    FRAME.to_excel(tmp_path / "a.xlsx", index=False)
    records = ir_measures.read_trec_qrels(QRELS["trec"])
    for given in (FRAME, pa.table(FRAME), records, *tmp_path.iterdir()):
        assert read_pairs(given, "relevant") == GRADES
    assert order(read_pairs(ir_measures.read_trec_run(RUNS["trec"]), "ranking")) == ORDER


@pytest.mark.parametrize(
    "text",
    [
        "ID;Query\n7;0\n9;1",
        "query\tid\t\n0\t7.0\t\n1\t9.0\t",
        "0,7\n1,9",
        "query id relevant\n0 7 True\n1 9 TRUE",
    ],
)
def test_pairs_without_grades(saved, text):
    assert read_pairs(saved("a.csv", text), "relevant") == {"0": {"7": 1}, "1": {"9": 1}}


def test_ids_in_python():
    hits = [{"pk": 1, "distance": 0.5}, {"pk": 2, "distance": 0.7}]
    for own in ([1, 2], {1, 2}, range(1, 3), np.array([1.0, 2.0]), ["1", "2", 2], hits):
        assert read_pairs([own, 3], "relevant", "pk") == [{"1": 1, "2": 1}, {"3": 1}]
    by_query = pd.Series([[1], [2]], index=[5, 3])
    assert read_pairs(by_query, "relevant") == {"5": {"1": 1}, "3": {"2": 1}}
    with pytest.raises(InvalidInputError, match="a set has no order"):
        read_pairs([{1, 2}], "ranking")
    with pytest.raises(InvalidInputError, match="True is no id"):
        read_pairs(np.eye(2, dtype=bool), "relevant")


@pytest.mark.parametrize("message", REFUSED)
def test_a_file_is_refused_with_its_name_and_the_cause(tmp_path, message):
    argument, name, text = REFUSED[message]
    (tmp_path / name).write_text(text)
    with pytest.raises(InvalidInputError, match=f"{name}: .*{message}"):
        read_pairs(tmp_path / name, argument)


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    uri = str(tmp_path_factory.mktemp("judged") / "x.db")
    with ManifoldClient(uri) as client:
        for name, file in (("d", "docs.npy"), ("e", "docs_doc_id.jsonl")):
            options = ["--manifold", "sphere", "--uri", uri]
            assert cli.main(["import", name, str(SAMPLES / file), *options]) == 0
            client.build_spectral(name)
        yield uri


@pytest.fixture
def run(database, monkeypatch, capsys):
    monkeypatch.chdir(SAMPLES)

    def command(line):
        capsys.readouterr()
        assert cli.main([*line.split(), "--uri", database, "--json"]) == 0
        return json.loads(capsys.readouterr().out)["relevance"]

    return command


@pytest.mark.parametrize("verb", ["evaluate", "build-spectral"])
@pytest.mark.parametrize(
    ("queries", "answers", "ndcg", "counts"),
    [
        ("queries.npy", "answers.csv", 100, {}),
        ("queries_query_id.jsonl", "answers.csv", 100, {}),
        ("queries_in_corpus.npz", "answers_in_corpus.json", 100, {"own_rows": 12}),
        ("queries.npy", "qrels_beir.tsv", 100, {}),
        ("queries.npy", "qrels.trec", 100, {}),
        ("queries.npy", "qrels_graded.json", 100, {}),
        ("queries.npy", "qrels.parquet", 100, {}),
        ("queries.npy", "answers_unjudged.csv", 100, {"unjudged": 1, "queries": 11}),
        (
            "queries.npy",
            "answers_unstored.csv",
            (1100 + 100 / (1 + 1 / np.log2(3))) / 12,
            {"unstored": 1},
        ),
    ],
)
def test_the_command_gives_the_right_result(run, verb, queries, answers, ndcg, counts):
    found = run(f"{verb} d --data {queries} --relevant {answers}")
    assert found["plain"]["ndcg"] == pytest.approx(ndcg)
    expected = {"queries": 12, "unjudged": 0, "unstored": 0, "own_rows": 0} | counts
    assert {name: found[name] for name in expected} == expected
    ending = f": {next(iter(counts.values()))}." if counts else "confidence."
    assert ending in found["summary"]


def test_judgements_that_name_a_field_lead_to_that_field(run):
    line = "evaluate e --data queries.npy --relevant answers_doc_id.csv"
    found = run(line)
    assert found["helps"] is None
    assert found["summary"].startswith("The ids seem not to match")
    assert "the field 'doc_id'" in found["summary"]
    assert run(f"{line} --group-by doc_id")["plain"]["ndcg"] == 100


def test_the_command_takes_a_run_and_a_filter_and_prints_tables(run, database, tmp_path, capsys):
    lines = (f"{n} Q0 {id_} {rank} 0 x\n" for n in range(12) for rank, id_ in enumerate([50, n]))
    (tmp_path / "run").write_text("".join(lines))
    line = f"evaluate d --data queries.npy --relevant qrels.trec --ranking {tmp_path / 'run'}"
    assert run(line)["plain"]["mrr"] == 50
    assert run(f"{line} --filter id<50")["plain"]["mrr"] == 100
    assert cli.main([*line.split(), "--uri", database]) == 0
    printed = capsys.readouterr().out
    assert printed.count("nDCG@10 goes from 63.1") == 1
    assert ["plain", "63.093", "100", "50", "-"] in map(str.split, printed.splitlines())


@pytest.mark.parametrize("column", ["QID", "query"])
def test_a_table_of_queries_names_them(run, tmp_path, column):
    table = pd.DataFrame(np.load("queries.npy")).add_prefix("f").rename_axis(column)
    table[::-1][:5].to_csv(tmp_path / "queries.csv")
    found = run(f"evaluate d --data {tmp_path / 'queries.csv'} --relevant qrels.trec")
    assert (found["queries"], found["plain"]["ndcg"]) == (5, 100)


@pytest.mark.parametrize("verb", ["evaluate", "build-spectral"])
def test_the_advice_about_a_file_of_queries_can_be_followed(run, database, tmp_path, capsys, verb):
    queries = np.load("queries.npy")
    queries[3] = np.nan
    np.savez(tmp_path / "two.npz", mine=queries, others=queries[::-1])
    line = f"{verb} d --data {tmp_path / 'two.npz'} --relevant qrels.trec"
    for advice, more in (("--key", " --key mine"), ("--skip-invalid", " --skip-invalid")):
        assert cli.main([*line.split(), "--uri", database]) == 1
        assert advice in capsys.readouterr().err
        line += more
    found = run(line)
    assert (found["queries"], found["plain"]["ndcg"]) == (11, 100)
    assert cli.main([verb, "d", "--key", "mine", "--uri", database]) == 1
