"""Files of judgements and of runs: TREC's, JSON, and tables."""

import re
from itertools import islice
from pathlib import Path
from typing import Any

from manifold_milvus.formats.chunks import FileError, counts_up
from manifold_milvus.formats.columns import metadata_columns
from manifold_milvus.formats.files import read_columns, reading
from manifold_milvus.formats.json_files import json_content
from manifold_milvus.formats.options import ReadOptions
from manifold_milvus.formats.pairs import (
    NUMBER_ROLES,
    Argument,
    Columns,
    Pairs,
    from_columns,
    from_values,
    role_of,
)
from manifold_milvus.formats.table import Table
from manifold_milvus.formats.text import Row, open_text, sheet_rows, text_rows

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
    if not path.is_file():
        raise FileError(path, "does not exist, or is not a file")
    with reading(path):
        if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
            return from_values(json_content(path), argument, key)
        if path.suffix.lower() == ".parquet":
            return from_columns(read_columns(path, ReadOptions()), argument)
        return from_columns(_columns(_table(path), argument), argument)


def _table(path: Path) -> Table:
    if path.suffix.lower() == ".xlsx":
        rows, separator = sheet_rows(path, ReadOptions())[0], ""
    else:
        with open_text(path) as stream:
            is_trec = any(map(_TREC_LINE.fullmatch, islice(stream, _TOP_ROWS)))
        rows, separator = text_rows(path, ReadOptions(separator="space" if is_trec else None))
    roles = (set(map(role_of, row.cells)) for row in islice(rows(), _TOP_ROWS))
    has_header = any("id" in own and own & {"query id", "query"} for own in roles)
    return Table(path, rows, ReadOptions(header=has_header), separator)


def _columns(table: Table, argument: Argument) -> Columns:
    rows, columns = table.all_rows(), dict[str, list[Any]]()
    names = table.names or _names_by_position(table, argument)
    for name, column in metadata_columns(table.path, names, range(len(names))).items():
        if role_of(name) in NUMBER_ROLES:
            columns[name] = _numbers(table, rows, column)
        elif role_of(name) in ("query id", "query", "id"):
            columns[name] = table.ids(rows, column)
        else:
            columns[name] = table.cells(rows, column)
    return columns


def _names_by_position(table: Table, argument: Argument) -> list[str]:
    width = max(column for column, kind in enumerate(table.kinds) if kind != "empty") + 1
    if width not in _UNNAMED[argument]:
        form = "TREC qrels" if argument == "relevant" else "a TREC run"
        raise FileError(
            table.path,
            f"has {width} columns, and is not {form}; give it a header with query_id and doc_id",
        )
    names = _UNNAMED[argument][width].split()
    if names[-1] == "score" and counts_up(table.cells(table.head[:2], 2)):
        names[-1] = "rank"  # as in MS MARCO's runs
    return names


def _numbers(table: Table, rows: list[Row], column: int) -> list[float]:
    for line, cells in rows:
        if not cells[column]:
            raise FileError(table.path, f"line {line} lacks a number; mend or remove the line")
        cells[column] = _TRUTHS.get(cells[column].lower(), cells[column])
    return list(table.numbers(rows, [column])[:, 0].tolist())
