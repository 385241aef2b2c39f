"""Rows in memory as a ``Corpus``."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import Array, positions
from manifold_milvus.search.batch import Batch
from manifold_milvus.search.memory import MemoryRows
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.source import Request
from manifold_milvus.spectral.live import Stamped


@dataclass(frozen=True)
class MemoryCorpus:
    """``mask`` marks the rows that may be hits, and ``tenant_key`` is the build's."""

    batch: Batch
    rows: MemoryRows
    stamps: Array
    tenant_key: str | None = None
    mask: Array | None = None

    @property
    def adapter(self) -> Adapter:
        return self.rows.adapter

    @property
    def filter_key(self) -> str:
        return "" if self.mask is None else f"a mask of {np.count_nonzero(self.mask)}"

    def around(
        self, points: Array, request: Request, left_out: Array | None
    ) -> tuple[Neighbours, Array]:
        found = self._search(points, request, left_out, self.mask if self.tenant_key else None)
        return found.with_ids(self.batch.ids[found.ids]), self.stamps[found.ids]

    def within(self, tenant: Any, points: Array, request: Request, left_out: Array) -> Neighbours:
        key = self.tenant_key
        mask = np.array([row.get(key) == tenant for row in self.batch.metadata]) if key else None
        found = self._search(points, request, left_out, mask)
        return found.with_ids(self.batch.ids[found.ids])

    def nearest(self, points: Array, request: Request, left_out: Array | None) -> Neighbours:
        found = self._search(points, request, left_out, self.mask)
        return found.with_ids(self.batch.ids[found.ids])

    def present(self, ids: Array, *, filtered: bool = True) -> Stamped:
        rows = self._rows_of(ids)
        rows = rows[self.mask[rows]] if filtered and self.mask is not None else rows
        return Stamped(self.batch.ids[rows], self.stamps[rows])

    def passing(self) -> Stamped:
        rows = slice(None) if self.mask is None else self.mask[: len(self.batch)]
        return Stamped(self.batch.ids[rows], self.stamps[rows])

    def read(self, ids: Array, keys: Sequence[str]) -> tuple[Batch, Array]:
        rows = self._rows_of(ids)
        return self.batch.take(rows), self.stamps[rows]

    def _rows_of(self, ids: Array) -> Array:
        held = self.batch.ids
        if not len(held):
            return positions(held, ids[:0])
        rows = held.searchsorted(ids).clip(max=len(held) - 1)
        return np.asarray(rows[held[rows] == ids])

    def _search(
        self, points: Array, request: Request, left_out: Array | None, mask: Array | None
    ) -> Neighbours:
        own = None if left_out is None else self._rows_of(left_out)
        allowed = None if mask is None else np.broadcast_to(mask, (len(points), len(mask)))
        return self.rows.search(points, request, left_out=own, allowed=allowed)
