"""What goes into an engine and comes out of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.filters.tree import EVERYTHING, Filter, all_of
from manifold_milvus.schema import Columns, Description, IndexInfo, joined

# A quarter of the 64 MB that a server accepts, which also keeps each side's buffers small.
MESSAGE_BYTES = 16 * 2**20


class Replicas(NamedTuple):
    number: int = 1
    resource_groups: tuple[str, ...] = ()


class Grant(NamedTuple):
    role: str
    privilege: str


@dataclass(frozen=True)
class Scope:
    """The rows of a collection that pass ``filter``.

    A server refuses to read named ``partitions`` that are released, and passes over unnamed ones.
    """

    collection: Description
    filter: Filter = EVERYTHING
    partitions: tuple[str, ...] = ()

    def where(self, *conditions: Filter) -> Self:
        # The user's filter stays last, where a server wants any random_sample.
        return type(self)(self.collection, all_of(*conditions, self.filter), self.partitions)


@dataclass(frozen=True)
class VectorQuery:
    """The ``count`` best rows for each of ``vectors``, with the key and ``fields``."""

    index: IndexInfo
    vectors: Array
    count: int
    params: Mapping[str, Any]
    fields: Sequence[str] = ()


@dataclass(frozen=True)
class Hits:
    """The hits of all queries end to end, best first. A score is L2 squared or inner product."""

    counts: Array
    scores: Array
    columns: Columns

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(
            np.concatenate([part.counts for part in parts]),
            np.concatenate([part.scores for part in parts]),
            joined([part.columns for part in parts]),
        )
