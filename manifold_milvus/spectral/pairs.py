"""Judgements and runs, which pair queries with ids, in the forms that the field writes them.

Queries and ids become text here, so that 17, 17.0 and "17" are one.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from numbers import Real
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from manifold_milvus.errors import InvalidInputError
from manifold_milvus.formats.chunks import Refusal, as_file_ids
from manifold_milvus.formats.names import listed as shown
from manifold_milvus.search.ids import ID, ids_of_hits, listed, require_order

T = TypeVar("T")
Argument = Literal["relevant", "ranking"]
# A query's ids, each with a number: its grade, or a score that is highest for the best hit.
# Hits with equal scores are in order.
Scored = dict[str, float]
# By the queries' names, or in their order.
Pairs = dict[str, Scored] | list[Scored]
Columns = Mapping[str, Sequence[Any]]

# A column's name is matched in lower case, and without spaces and punctuation.
_ROLES = {
    "query id": "(q|query|topic|question)(id|no|num|number)",
    "query": "q|query|topic|question",
    "id": "(d|p|doc|document|corpus|passage|chunk|row|item)?id|docno|doc|document",
    "grade": "rel|relevance|relevant|isrelevant|grade|label|judge?ment|rating",
    "score": "score|sim|similarity",
    "rank": "rank|position",
    "filler": r"|q0|iter|iteration|index|unnamed\d+|indexlevel\d+",
}
# Some data sets quote their grades.
_NUMERAL = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def role_of(column: Any) -> str | None:
    name = re.sub(r"[\W_]", "", str(column)).casefold()
    return next((role for role, names in _ROLES.items() if re.fullmatch(names, name)), None)


def as_text(value: Any) -> str:
    """An id, or the name of a query."""
    (plain,) = as_file_ids([value.item() if isinstance(value, np.generic) else value])
    if type(plain) not in (int, str):
        raise Refusal(f"{value!r:.60} is no id; give whole numbers or text")
    return str(plain)


def read_pairs(given: Any, argument: Argument, key: str = ID) -> Pairs:
    """From a file, a table, a dict by query, or a list. Hits have their ids under ``key``."""
    if isinstance(given, str | os.PathLike):
        # Only now, since the libraries that read files are slow to import.
        from manifold_milvus.spectral.pair_files import read_pair_file

        return read_pair_file(Path(given), argument, key)
    try:
        if hasattr(given, "columns"):
            names = getattr(given, "column_names", given.columns)
            return from_columns({name: listed(given[name]) for name in names}, argument)
        return from_values(given.to_dict() if hasattr(given, "to_dict") else given, argument, key)
    except InvalidInputError as error:
        raise InvalidInputError(f"{argument}: {error}") from None


def from_values(given: Any, argument: Argument, key: str) -> Pairs:
    if isinstance(given, Mapping):
        return {as_text(query): _scored(query, own, argument, key) for query, own in given.items()}
    if isinstance(given, str | set | frozenset) or not np.iterable(given):
        raise Refusal("give a list of ids for each query, or a dict of them by query")
    lines = [line._asdict() if hasattr(line, "_asdict") else line for line in listed(given)]
    are_records = lines and all(isinstance(line, Mapping) for line in lines)
    if are_records and {"query id", "query"} & set(map(role_of, lines[0])):
        columns = {name: [line.get(name) for line in lines] for name in lines[0]}
        return from_columns(columns, argument)
    return [_scored(query, own, argument, key) for query, own in enumerate(lines)]


def _scored(query: Any, given: Any, argument: Argument, key: str) -> Scored:
    """From one query's ``{id: number}``, its ids or hits, or its only id."""
    try:
        if isinstance(given, Mapping):
            return {as_text(id_): _number(value) for id_, value in given.items()}
        if argument == "ranking":
            require_order(given)
        hits = listed(given) if np.iterable(given) and not isinstance(given, str) else [given]
        return dict.fromkeys(map(as_text, ids_of_hits(hits, key)), 1.0)
    except InvalidInputError as error:
        raise Refusal(f"for the query {query!r}, {error}") from None


def _number(value: Any) -> float:
    is_number = isinstance(value, Real | np.bool_) or _NUMERAL.fullmatch(str(value))
    if not is_number or not math.isfinite(float(value)):
        raise Refusal(f"{value!r:.60} is no grade, score or rank; give a number")
    return float(value)


def from_columns(columns: Columns, argument: Argument) -> dict[str, Scored]:
    """From a table with a row for each pair."""
    queries, ids = _column(columns, as_text, "query id", "query"), _column(columns, as_text, "id")
    if not (queries and ids):
        names = shown(list(map(str, columns)))
        raise Refusal(f"needs rows under the columns query_id and doc_id, and has {names}")
    if argument == "ranking":
        scores = _column(columns, _number, "score", "grade")
        return _ranked(queries, ids, scores, _column(columns, _number, "rank"))

    grades = _column(columns, _number, "grade", "score")
    others = [name for name in columns if role_of(name) in (None, "rank")]
    if others and not grades:
        raise Refusal(
            f"has the column {others[0]!r}, which may say that a pair is not relevant; if it holds "
            "grades, name it relevance, and otherwise remove it"
        )
    graded: dict[str, Scored] = {}
    for query, id_, grade in zip(queries, ids, grades or [1.0] * len(ids), strict=True):
        if graded.setdefault(query, {}).setdefault(id_, grade) != grade:
            raise Refusal(f"grades the id {id_!r} twice for the query {query!r}; keep one")
    return graded


def _column(columns: Columns, convert: Callable[[Any], T], *roles: str) -> list[T]:
    """The values for the first of these roles that the table has, or none."""
    for role in roles:
        names = [name for name in columns if role_of(name) == role]
        if len(names) > 1:
            raise Refusal(f"has the columns {shown(names)}; keep only one of them")
        if not names:
            continue
        values: list[T] = []
        for value in columns[names[0]]:
            try:
                values.append(convert(value))
            except InvalidInputError as error:
                raise Refusal(f"in row {len(values)} of {names[0]!r}, {error}") from None
        return values
    return []


def _ranked(
    queries: list[str], ids: list[str], scores: list[float], ranks: list[float]
) -> dict[str, Scored]:
    """By falling score, then by rank, and then in the order of the rows."""
    scores, ranks = scores or [0.0] * len(ids), ranks or [0.0] * len(ids)
    rows = defaultdict(list)
    for row in sorted(range(len(ids)), key=lambda row: (-scores[row], ranks[row])):
        rows[queries[row]].append(row)
    falls = [(a, b) for own in rows.values() for a, b in pairwise(own) if scores[a] > scores[b]]
    if falls and all(ranks[a] > ranks[b] for a, b in falls):
        raise Refusal("has scores that rise with the rank; if they are distances, negate them")
    return {query: dict.fromkeys([ids[n] for n in own], 1.0) for query, own in rows.items()}
