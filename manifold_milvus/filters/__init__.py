"""Filters as trees, which every engine answers alike. Nothing here does I/O."""

from manifold_milvus.filters.parsing import parse, refuse_native_tests
from manifold_milvus.filters.tree import (
    EVERYTHING,
    Compare,
    Filter,
    Key,
    Member,
    all_of,
    one_of,
)

__all__ = [
    "EVERYTHING",
    "Compare",
    "Filter",
    "Key",
    "Member",
    "all_of",
    "one_of",
    "parse",
    "refuse_native_tests",
]
