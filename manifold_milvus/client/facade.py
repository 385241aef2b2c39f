"""The client, which gathers the verbs of the other modules."""

import os
from typing import Any, Self

from manifold_milvus.client.collections import CollectionVerbs
from manifold_milvus.client.exploring import ExploringVerbs
from manifold_milvus.client.means import MeanVerbs
from manifold_milvus.client.partitions import PartitionVerbs
from manifold_milvus.client.reading import ReadingVerbs
from manifold_milvus.client.searching import SearchingVerbs
from manifold_milvus.client.snapshots import SnapshotVerbs
from manifold_milvus.client.spectral import SpectralVerbs
from manifold_milvus.client.writing import WritingVerbs
from manifold_milvus.engine import MilvusClient, connect
from manifold_milvus.search.request import whole_number
from manifold_milvus.store.catalog import Catalog
from manifold_milvus.store.collection import Stores
from manifold_milvus.store.disk_cache import DiskCache
from manifold_milvus.store.row_cache import RowCache


# The API reference lists the verbs from the last of these to the first.
class ManifoldClient(
    PartitionVerbs,
    SnapshotVerbs,
    MeanVerbs,
    ExploringVerbs,
    SpectralVerbs,
    ReadingVerbs,
    SearchingVerbs,
    WritingVerbs,
    CollectionVerbs,
):
    """Stores points of a manifold in Milvus, and finds their nearest neighbours.

    Threads may share a client. These arguments mean the same in every verb that has them:

    - ``collection_name`` is the collection's name, or an alias.
    - ``filter`` is a Milvus expression over ``id`` and the metadata. ``filter_params`` has a value
      for each ``{name}`` in it, and there text stays text.
    - ``radius`` admits only rows within this distance. ``limit`` then applies only if it is given.
    - ``group_by_field`` gives one hit for each value of this key, such as the best chunk of each
      document.
    - ``search_params`` is the effort of an approximate index, such as ``{"ef": 256}``.
    - ``output_fields`` lists metadata keys, "point", or "*" for everything.
    - ``partition_names`` has a read look only in these partitions.
    - ``consistency_level`` is by default "Session", which sees the writes of this process. "Strong"
      waits for those of others too, and "Bounded" and "Eventually" for none.
    - ``timeout`` is the seconds to wait for each request, and by default the client's.

    Any verb raises ``CollectionNotFoundError`` if its collection is missing, and ``StoreError`` if
    Milvus refuses or cannot be reached. It raises ``InvalidInputError`` for an argument that cannot
    be used. For a point that is not on the manifold that is an ``InvalidPointError``, whose
    ``index`` is the first bad row. A write that fails part-way raises ``PartialWriteError``.

    Parameters
    ----------
    uri : str, path, or MilvusClient, default "http://localhost:19530"
        A path that ends in ``.db`` (Milvus Lite, which one process holds at a time), a server's
        address, or a client that stays the caller's to close.
    timeout : float, default 60
        Seconds to wait for each request.
    cache_bytes : int, default 256 MiB
        The most that the cache of decoded points holds between calls.
    cache_dir : str or path, optional
        Where spectral builds are cached. By default ``MANIFOLD_MILVUS_CACHE``, or else the user's
        cache folder.
    spectral_bytes : int, default 4 GiB
        A build whose vectors exceed this is ranked inside Milvus.
    **options
        For ``MilvusClient``, such as ``token`` and ``db_name``.
    """

    def __init__(
        self,
        uri: str | os.PathLike[str] | MilvusClient = "http://localhost:19530",
        *,
        timeout: float | None = 60,
        cache_bytes: int = 256 * 2**20,
        cache_dir: str | os.PathLike[str] | None = None,
        spectral_bytes: int = 4 * 2**30,
        **options: Any,
    ) -> None:
        budget = whole_number("spectral_bytes", spectral_bytes, least=0)
        points = RowCache(whole_number("cache_bytes", cache_bytes, least=0))
        engine = connect(uri, timeout, **options)
        self.catalog = Catalog(Stores(engine, points, DiskCache(cache_dir), budget))

    @property
    def milvus(self) -> MilvusClient:
        """The wrapped client, for aliases and the like. Writing through it skips the encoding."""
        return self.catalog.engine.milvus

    def close(self) -> None:
        """Disconnect. A ``MilvusClient`` that was passed in stays open."""
        self.catalog.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
