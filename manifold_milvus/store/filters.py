"""Filter expressions in which users' text stays text."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from manifold_milvus.errors import InvalidInputError

# Both engines read these escapes, and take every other character as it is.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\r": "\\r"})
_STRING_OR_PLACEHOLDER = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\{(\w+)\}""")


def literal(value: Any) -> str:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, str):
        return f'"{value.translate(_ESCAPES)}"'
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return str(value)
    if isinstance(value, list | tuple | set | range):
        if all(type(item) is int for item in value):
            return str(list(value))
        return f"[{', '.join(map(literal, value))}]"
    raise InvalidInputError(f"a filter holds text, finite numbers and lists, not {value!r}")


def fill(template: str | None, params: Mapping[str, Any] | None) -> str:
    """Replace each ``{name}`` outside a string by its value, which the engines cannot all do."""
    if not isinstance(template, str | None):
        raise InvalidInputError(f"a filter is a string, not {type(template).__name__}")

    def replace(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0]
        if match[1] not in (params or {}):
            raise InvalidInputError(f"the filter names {match[0]}, which is not in filter_params")
        return literal((params or {})[match[1]])

    return _STRING_OR_PLACEHOLDER.sub(replace, template or "").strip()


def one_of(field: str, values: Iterable[Any]) -> str:
    return f"{field} in {literal(values if isinstance(values, np.ndarray) else list(values))}"


def all_of(*conditions: str) -> str:
    present = [condition for condition in conditions if condition]
    return present[0] if len(present) == 1 else " and ".join(f"({part})" for part in present)
