"""What a search needs from the place where the rows are, be that Milvus or memory."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.search.history import ShortlistHistory
from manifold_milvus.search.projection import Record
from manifold_milvus.search.request import Request


class PointGroup(NamedTuple):
    """``points[rows]`` are the canonical points of the requested slots at ``places``."""

    places: Array | slice
    points: Array
    rows: Array


class RowSource(Protocol):
    """The rows that pass one filter, for one batch of queries.

    A *slot* is a small integer that stands for a row during the batch. The defaults suit rows
    that are at hand and never change.
    """

    adapter: Adapter
    history: ShortlistHistory
    # Whether ``nearest`` returns the truly cheapest vectors.
    exact: bool
    longest_shortlist: int
    # Whether a row shows that it was rewritten, without its point being read.
    has_stamps: bool = True
    may_repeat_keys: bool = False
    # Whether the collection ranks in a way of its own, which a proof would not bear out.
    has_own_ranking: bool
    # Whether a cost from ``nearest`` may stand for a distance, without the point being read.
    trusts_costs: bool = False
    # How much cheaper than a hit of ``nearest`` a later or a missing row may be.
    tie_margin: float = 0.0

    @property
    def size(self) -> int:
        """How many rows there are, which may take a request."""

    @property
    def buckets(self) -> Callable[[Array], Array] | None:
        """Under LSH: from some vectors to a table of the slots that share a bucket with each."""
        return None

    def nearest(self, vectors: Array, count: int, cutoffs: Array | None) -> tuple[Array, Array]:
        """Tables of slots and costs, cheapest first, padded with −1 and infinity.

        Rows beyond ``cutoffs`` may be left out. The padding then has a cost beyond the cutoff.
        """

    def own_ranking(self, points: Array, count: int) -> tuple[Array, Array]:
        """For canonical queries: tables of slots, and of the distances that are known or NaN."""

    def may_hide_rows(self, slots: Array, count: int) -> Array:
        """For each line of hits of ``nearest``: whether they are so often stored twice that they
        may have filled all ``count`` places, and kept other rows as cheap as they are out.
        """
        return np.zeros(len(slots), bool)

    def scan(self) -> Iterator[Array]:
        """Every slot once, in blocks and in order of id."""

    def expect_seeds(self) -> None:
        """Only the first of the hits matter much, so an approximate index may try less hard."""
        return

    def expect_points(self) -> None:
        """Every candidate's point will be read, so nothing else need come with the hits."""
        return

    def prefetch(self, slots: Array) -> None:
        """Get these points ready in one go."""
        return

    def points(self, slots: Array) -> Iterator[PointGroup]:
        """The points of these slots, which may repeat. A row that is gone is left out."""

    def slots(self, ids: Array) -> Array:
        """A slot for each id, or −1 if it is known to have no row here."""

    def ids(self, slots: Array) -> Array: ...

    def groups(self, slots: Array, key: str) -> Array:
        """A number for each slot's value of ``key``, or −1 for a row that is gone."""

    def values(self, slots: Array, key: str) -> list[Any]:
        """Each slot's value of one of the request's keys, or None if it has changed or gone."""

    def entities(self, slots: Array) -> list[Record | None]:
        """The request's fields for each slot. None says that the row has changed or gone."""

    def read_whole(self) -> "RowSource":
        """The same rows, each read by its id in one piece, whatever a search says of it."""
        return self

    def have_moved(self, slots: Array, stamps: Array, digests: Array) -> Array:
        """Which rows hold another point than when they had these stamps and digests."""


class Part(NamedTuple):
    """Some queries of a call, which share a filter, and a way to get at their rows."""

    queries: Array
    open_rows: Callable[[], RowSource]


class Corpus(Protocol):
    """A collection or a snapshot, for the length of one call."""

    manifold: Manifold
    parts_at_once: int

    def as_ids(self, given: Any) -> Array:
        """A user's ids, checked. Hits of pymilvus's or ours stand for their ids."""

    def points_of(self, ids: Array) -> Array:
        """The canonical points of some rows, or an error if one is missing."""

    def has_key(self, key: str) -> bool:
        """Whether a field of this name is declared, or any row has a value for it."""

    def parts(self, request: Request, count: int) -> Iterator[Part]:
        """``count`` queries, split by the rows that they may have."""


def require_group_key(corpus: Corpus, key: str) -> None:
    if not corpus.has_key(key):
        raise InvalidInputError(f"no row has the key {key!r} to group by; check its spelling")
