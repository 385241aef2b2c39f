"""Verbs that compare all rows with each other."""

from collections.abc import Mapping, Sequence
from typing import Any

from scipy import sparse

from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import Array, Id
from manifold_milvus.client.base import Connected, scope_of
from manifold_milvus.client.loading import adapter_for_memory, read_all
from manifold_milvus.engine import Scope
from manifold_milvus.search import all_pairs
from manifold_milvus.search.projection import NO_FIELDS
from manifold_milvus.search.request import Wanted, checked_radius
from manifold_milvus.store.collection import Collection
from manifold_milvus.telemetry import observed


class ExploringVerbs(Connected):
    @observed
    def neighbour_graph(
        self,
        collection_name: str,
        limit: int | None = None,
        *,
        radius: float | None = None,
        connected: bool = False,
        filter: str = "",
        filter_params: Mapping[str, Any] | None = None,
        partition_names: Sequence[str] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> tuple[Array, sparse.csr_array]:
        """The exact graph of nearest neighbours among the matching rows, read into memory.

        Parameters
        ----------
        limit : int, optional
            Each row is joined to so many of its nearest. By default 10, or all within ``radius``.
        connected : bool, default False
            Also add the shortest edges that join separate pieces, as HDBSCAN needs.

        Returns
        -------
        ids : ndarray, shape (n_rows,)
            In ascending order.
        graph : scipy.sparse.csr_array, shape (n_rows, n_rows)
            Distances, symmetric, and without a diagonal. Copies are joined by a stored 0.
        """
        wanted, scope = Wanted.of(limit, radius), scope_of(filter, filter_params, partition_names)
        adapter, points, ids = self.catalog.read(
            collection_name, lambda c: _in_memory(c, scope(c)), timeout, consistency_level
        )
        return ids, all_pairs.neighbour_graph(adapter, points, wanted, connected=connected)

    @observed
    def duplicates(
        self,
        collection_name: str,
        radius: float = 0.0,
        *,
        filter: str = "",
        filter_params: Mapping[str, Any] | None = None,
        partition_names: Sequence[str] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> list[list[Id]]:
        """The sets of near copies among the matching rows, read into memory.

        Two rows within ``radius`` are in one set, and so is a chain of such rows. A set is a list
        of two or more ids, in ascending order.
        """
        within, scope = checked_radius(radius), scope_of(filter, filter_params, partition_names)
        adapter, points, ids = self.catalog.read(
            collection_name, lambda c: _in_memory(c, scope(c)), timeout, consistency_level
        )
        return all_pairs.duplicates(adapter, points, ids, within)


def _in_memory(collection: Collection, scope: Scope) -> tuple[Adapter, Array, Array]:
    rows, _ = read_all(collection, scope, NO_FIELDS)
    adapter = adapter_for_memory(collection, rows.points)
    return adapter, adapter.manifold.canonical(rows.points), rows.ids
