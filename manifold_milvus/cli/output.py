"""Printing reports for people or as JSON. Users' text is never read as markup."""

import json
import sys
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def print_json(value: Any) -> None:
    print(json.dumps(value, default=_plain))


def show(report: Mapping[str, Any]) -> None:
    """Single values as a list, then each list of records as a table."""
    tables = {
        name: value
        for name, value in report.items()
        if isinstance(value, list) and value and isinstance(value[0], Mapping)
    }
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in report.items():
        if name not in tables and name != "eigenvalues" and value not in ([], {}, None):
            grid.add_row(
                Text(name.replace("_", " ")),
                _cell(value["summary"] if name in ("spectral", "relevance", "held_out") else value),
            )
    _console().print(grid)
    for name, rows in tables.items():
        show_table(rows, title=name)


def show_table(rows: Sequence[Mapping[str, Any]], title: str | None = None) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row))
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for name in names:
        table.add_column(_cell(name), overflow="fold")
    columns = [_told_apart([row.get(name) for row in rows]) for name in names]
    for cells in zip(*columns, strict=True):
        table.add_row(*map(_cell, cells))
    _console().print(table)


def _told_apart(values: list[Any]) -> list[Any]:
    """Fractions as text, with as many digits as it takes for different ones to look different."""
    numbers = {value for value in values if isinstance(value, float)}
    digits = next(
        (n for n in range(6, 17) if len({f"{x:.{n}g}" for x in numbers}) == len(numbers)), 17
    )
    return [_fraction(value, digits) if isinstance(value, float) else value for value in values]


def _fraction(value: float, digits: int = 6) -> str:
    """A large number, such as a time in seconds, is given whole."""
    return repr(value) if abs(value) >= 1e5 else f"{value:.{digits}g}"


def printable(text: str) -> str:
    """Without line breaks or anything else that could steer a terminal."""
    return "".join(mark if mark.isprintable() else repr(mark)[1:-1] for mark in text)


def _console() -> Console:
    console = Console()
    # In a pipe, wrapped lines would defeat grep.
    return console if console.is_terminal else Console(width=10_000)


def _cell(value: Any) -> Text:
    return Text(printable(_text(value)))


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(
            f"{name}={_text(item)}" for name, item in value.items() if item is not None
        )
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    return "-" if value is None else _fraction(value) if isinstance(value, float) else str(value)


def _plain(value: Any) -> Any:
    if isinstance(value, date):
        return value.isoformat()
    return [value.real, value.imag] if isinstance(value, complex) else value.tolist()


def tell_skipped(skipped: list[dict[str, Any]], files: Sequence[str] = ()) -> None:
    for file in files:
        print(printable(f"left out: {file}"), file=sys.stderr)
    for line in skipped:
        print(printable("skipped: row {row} of {file} {problem}".format_map(line)), file=sys.stderr)
