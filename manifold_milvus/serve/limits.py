"""How much one request may ask for, so that its time and memory are bounded."""

from math import prod
from typing import Any

from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold

MOST_BODY_BYTES = 16 * 2**20
MOST_REPLY_BYTES = 64 * 2**20
MOST_HEADER_BYTES = 2**20
# Of all replies that wait for their callers to read them.
MOST_UNREAD_BYTES = 4 * MOST_REPLY_BYTES
MOST_QUERIES = MOST_HITS = 1024
MOST_ROWS = 10_000
MOST_HITS_IN_ALL = 100_000
MOST_FILTER_CHARACTERS = 2_000_000
BYTES_A_NUMBER = 16


def require_few(count: int, most: int, what: str) -> None:
    if count > most:
        raise InvalidInputError(f"a request may have {most} {what}, not {count}; split it")


def most_points(manifold: Manifold) -> int:
    """How many fit into a reply, or may be read as queries."""
    return MOST_REPLY_BYTES // (BYTES_A_NUMBER * prod(manifold.point_shape))


def reply_share(manifold: Manifold, rows: int, has_points: bool) -> float:
    """The size of a reply with so many rows, as a share of the largest that is allowed."""
    most = min(MOST_HITS_IN_ALL, most_points(manifold)) if has_points else MOST_HITS_IN_ALL
    return rows / max(most, 1)


def require_short_filters(texts: str | list[str], params: Any) -> None:
    """With a filter for each query, whatever the queries share is copied for each."""
    if isinstance(texts, str) and not isinstance(params, list):
        return
    if isinstance(texts, str):
        texts = [texts] * len(params)
    if isinstance(params, list):
        sizes = [len(repr(values)) for values in params]
    else:
        sizes = [len(repr(params))] * len(texts)
    total = sum(len(text) + text.count("{") * n for text, n in zip(texts, sizes, strict=False))
    require_few(total, MOST_FILTER_CHARACTERS, "characters in its filters with their values")
