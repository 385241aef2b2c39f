"""Verbs that change rows."""

from collections.abc import Mapping
from typing import Any

from manifold_milvus.client import writes
from manifold_milvus.client.base import Connected
from manifold_milvus.reports import Deleted, Inserted, Updated, Upserted
from manifold_milvus.search.batch import reusable
from manifold_milvus.search.metadata import Metadata
from manifold_milvus.store.names import check_name
from manifold_milvus.store.writer import Writer
from manifold_milvus.telemetry import observed


class WritingVerbs(Connected):
    @observed
    def insert(
        self,
        collection_name: str,
        data: Any,
        ids: Any = None,
        metadata: Metadata = None,
        *,
        partition_name: str | None = None,
        timeout: float | None = None,
    ) -> Inserted:
        """Add rows. Nothing is written if any is invalid, or any id is already stored.

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        data : array_like, shape (n_rows, *point_shape), or list of dicts
            Points, or rows with a "point", an "id" and metadata.
        ids : int, str, or a list of them, optional
            By default they are generated.
        metadata : dict of columns, DataFrame, or list of dicts, optional
            A value for each row: JSON, or of a declared field's type.
        partition_name : str, optional
            The partition.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Returns
        -------
        Inserted
            ``insert_count`` and ``ids``.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        DuplicateIdError
            If an id is stored already, or comes twice.
        PartialWriteError
            If the write fails part-way. Upserting the batch again is safe.
        """
        ids, metadata = reusable(ids), reusable(metadata)
        return self.catalog.run(
            collection_name,
            lambda c: writes.insert(c, data, ids, metadata, _named(partition_name)),
            timeout,
            recent=True,
        )

    @observed
    def upsert(
        self,
        collection_name: str,
        data: Any,
        ids: Any = None,
        metadata: Metadata = None,
        *,
        partition_name: str | None = None,
        timeout: float | None = None,
    ) -> Upserted:
        """Add rows, or replace stored ones whole.

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        data : array_like, shape (n_rows, *point_shape), or list of dicts
            Points, or rows with a "point", an "id" and metadata.
        ids : int, str, or a list of them, optional
            Ids of rows.
        metadata : dict of columns, DataFrame, or list of dicts, optional
            A value for each row: JSON, or of a declared field's type.
        partition_name : str, optional
            Where the rows go. By default, a stored row stays in its own.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Returns
        -------
        Upserted
            ``upsert_count`` and ``ids``.

        Raises
        ------
        InvalidPointError
            If a point is not on the manifold. ``index`` is the first bad row.
        PartialWriteError
            If the write fails part-way. Upserting the batch again is safe.
        """
        ids, metadata = reusable(ids), reusable(metadata)
        return self.catalog.run(
            collection_name,
            lambda c: writes.upsert(c, data, ids, metadata, _named(partition_name)),
            timeout,
            recent=True,
        )

    @observed
    def update(
        self,
        collection_name: str,
        ids: Any,
        metadata: Metadata,
        *,
        timeout: float | None = None,
    ) -> Updated:
        """Change some metadata of stored rows. Their points, partitions and other keys stay.

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        ids : int, str, or a list of them
            Ids of rows.
        metadata : dict of columns, DataFrame, or list of dicts
            A value for each row: JSON, or of a declared field's type.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Returns
        -------
        Updated
            ``update_count`` and ``ids``.

        Raises
        ------
        InvalidInputError
            If an id is not stored, or a value has the wrong type. Nothing is written.
        PartialWriteError
            If the write fails part-way. Upserting the batch again is safe.
        """
        ids, metadata = reusable(ids), reusable(metadata)
        return self.catalog.run(
            collection_name, lambda c: writes.update(c, ids, metadata), timeout, recent=True
        )

    @observed
    def delete(
        self,
        collection_name: str,
        ids: Any = None,
        *,
        filter: str = "",
        filter_params: Mapping[str, Any] | None = None,
        partition_name: str | None = None,
        timeout: float | None = None,
    ) -> Deleted:
        """Delete rows, either by ids or by filter.

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        ids : int, str, or a list of them, optional
            Ids of rows.
        filter : str, optional
            A Milvus expression over ``id`` and the metadata.
        filter_params : dict, optional
            Values for ``{name}`` in the filter. Text stays text.
        partition_name : str, optional
            The partition.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Returns
        -------
        Deleted
            ``delete_count``, of the rows that existed.

        Raises
        ------
        InvalidInputError
            If the filter or another argument cannot be used.
        """
        ids = reusable(ids)
        return self.catalog.run(
            collection_name,
            lambda c: writes.delete(c, ids, filter, filter_params, _named(partition_name)),
            timeout,
            recent=True,
        )

    def flush(self, collection_name: str, timeout: float | None = None) -> None:
        """Seal recent rows so that they are indexed. Rows are stored and found without this.

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Raises
        ------
        CollectionNotFoundError
            If there is no such collection.
        """
        self.catalog.run(collection_name, lambda c: Writer(c).flush(), timeout)


def _named(partition: Any) -> str | None:
    return None if partition is None or str(partition) == "" else check_name(partition, "partition")
