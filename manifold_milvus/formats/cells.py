"""What kind of values a column of cells holds."""

import re
from collections.abc import Sequence
from typing import Literal

from manifold_milvus.formats.text import is_number, is_vector
from manifold_milvus.search.ids import WHOLE

CODE = re.compile(r"[+-]?(0\d.*|\d{16,})", re.ASCII)
MISSING = ("", "na", "n/a", "nan", "null", "#n/a")
# A code is made of digits, but is text, such as 007. A stray word makes no column text.
Kind = Literal["whole", "real", "code", "vector", "text", "empty"]
NUMERIC = ("whole", "real", "code")


def column_kind(cells: Sequence[str]) -> Kind:
    filled = [cell for cell in cells if cell.lower() not in MISSING]
    numbers = list(filter(is_number, filled))
    if not filled:
        return "real" if "nan" in map(str.lower, cells) else "empty"
    if 2 * len(numbers) < len(filled):
        return "vector" if 2 * sum(map(is_vector, filled)) > len(filled) else "text"
    if all(map(WHOLE.fullmatch, numbers)):
        return "whole"
    return "code" if any(map(CODE.fullmatch, numbers)) else "real"
