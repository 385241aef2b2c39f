"""Files of judgements and of runs: TREC's, JSON, and tables."""

import re
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from manifold_milvus.formats.chunks import Refusal, counts_up, reading
from manifold_milvus.formats.columns import by_name
from manifold_milvus.formats.files import read_columns
from manifold_milvus.formats.json_files import json_content
from manifold_milvus.formats.options import ReadOptions
from manifold_milvus.formats.table import Table, cells_of
from manifold_milvus.formats.text import Row, open_text, read_rows
from manifold_milvus.spectral.pairs import Argument, Pairs, from_columns, from_values, role_of

# The columns of a file without a header, by their number. The widest forms are TREC's.
_UNNAMED = {
    "relevant": {2: "query id", 3: "query id grade", 4: "query iteration id grade"},
    "ranking": {2: "query id", 3: "query id score", 6: "query iteration id rank score tag"},
}
# TREC's ids may hold commas, and its files mix tabs with spaces.
_TREC_LINE = re.compile(r"\s*\S+\s+([Qq]0|[\d.]+)\s+\S+\s+-?[\d.]+(\s+\S+\s+\S+)?\s*")
_TRUTHS = {"true": "1", "false": "0"}
_TOP_ROWS = 10


def read_pair_file(path: Path, argument: Argument, key: str) -> Pairs:
    with reading(path):
        if not path.is_file():
            raise Refusal("does not exist, or is not a file")
        if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
            return from_values(json_content(path), argument, key)
        if path.suffix.lower() == ".parquet":
            return from_columns(read_columns(path, ReadOptions()), argument)
        table = _table(path)
        names = table.names if table.has_header else _names_by_position(table, argument)
        rows, named = table.all_rows(), by_name(names, range(len(names))).items()
        return from_columns({n: _values(table, rows, c, role_of(n)) for n, c in named}, argument)


def _table(path: Path) -> Table:
    options = ReadOptions()
    if path.suffix.lower() != ".xlsx":
        with open_text(path) as stream:
            if any(map(_TREC_LINE.fullmatch, islice(stream, _TOP_ROWS))):
                options = ReadOptions(separator="space")
    rows, _ = read_rows(path, options)
    roles = (set(map(role_of, row.cells)) for row in islice(rows(), _TOP_ROWS))
    has_header = any("id" in own and own & {"query id", "query"} for own in roles)
    return Table(path, replace(options, header=has_header))


def _names_by_position(table: Table, argument: Argument) -> list[str]:
    width = max(column for column, kind in enumerate(table.kinds) if kind != "empty") + 1
    if width not in _UNNAMED[argument]:
        form = "TREC qrels" if argument == "relevant" else "a TREC run"
        raise Refusal(f"has {width} columns, and is not {form}; add a header: query_id, doc_id")
    names = _UNNAMED[argument][width].split()
    if names[-1] == "score" and counts_up(cells_of(table.head[:2], 2)):
        names[-1] = "rank"  # as in MS MARCO's runs
    return names


def _values(table: Table, rows: list[Row], column: int, role: str | None) -> list[Any]:
    if role in ("query id", "query", "id"):
        return table.ids(rows, column)
    if role not in ("grade", "score", "rank"):
        return cells_of(rows, column)
    for line, cells in rows:
        if not cells[column]:
            raise Refusal(f"line {line} lacks a number; mend or remove the line")
        cells[column] = _TRUTHS.get(cells[column].lower(), cells[column])
    return list(table.numbers(rows, [column])[:, 0].tolist())
