"""Points and ids as JSON brings them, turned into what the client takes."""

import re
from contextlib import suppress
from typing import Any

import numpy as np

from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.validation import as_numbers
from manifold_milvus.search.ids import IdType, ids_of_hits

_INTEGER = re.compile(r"-?[0-9]{1,19}")


def points(manifold: Manifold, data: Any) -> Any:
    """As a stack, if they make one. Anything else is for the client to take or to refuse."""
    with suppress(InvalidInputError):
        if np.dtype(manifold.dtype).kind == "c":
            pairs = as_numbers(data)
            if pairs.shape[-1 - len(manifold.point_shape) :] == (*manifold.point_shape, 2):
                return manifold.stack(pairs @ [1, 1j])
        return manifold.stack(data)
    return data


def ids(id_type: IdType, given: Any) -> Any:
    """One id, or lists of them, with integers that came as text turned back."""
    if id_type == "str":
        return given
    if isinstance(given, list):
        return [ids(id_type, item) for item in given]
    is_integer_text = isinstance(given, str) and _INTEGER.fullmatch(given)
    return int(given) if is_integer_text else given


def candidates(id_type: IdType, key: str, given: list[Any]) -> Any:
    """The ids of one query's candidates, which may be hits with the primary ``key``."""
    found = ids_of_hits(given, key)
    if None in found:
        raise InvalidInputError(f"candidate {found.index(None)} has no id; give it under {key!r}")
    return ids(id_type, found)


def row(manifold: Manifold, id_type: IdType, given: Any) -> Any:
    """A row of an upsert, with its "id" and its "point"."""
    if not isinstance(given, dict):
        return given
    decoded = dict(given)
    if "id" in given:
        decoded["id"] = ids(id_type, given["id"])
    stack = points(manifold, given.get("point"))
    if isinstance(stack, np.ndarray) and len(stack) == 1:
        decoded["point"] = stack[0]
    return decoded
