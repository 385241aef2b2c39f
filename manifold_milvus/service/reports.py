"""What the client's verbs report. Each is a plain dict of JSON types."""

from typing import Any, TypedDict

from manifold_milvus.arrays import Id
from manifold_milvus.spectral.report import SpectralReport


class CollectionDescription(TypedDict):
    """A collection. ``exact`` says that its index allows proofs."""

    collection_name: str
    manifold: dict[str, Any]
    point_shape: list[int]
    count: int
    id_type: str
    partitions: list[str]
    fields: dict[str, str]
    partition_key: str | None
    ttl: int | None
    num_shards: int
    replica_number: int
    mmap: bool
    vector: str
    vector_dim: int
    vector_costs: dict[str, float]
    index_type: str
    index_params: dict[str, Any]
    exact: bool
    format: int | None
    attached: bool
    reindexing: bool
    spectral: SpectralReport | None


class Inserted(TypedDict):
    """The rows of an insert, with their given or generated ids."""

    insert_count: int
    ids: list[Id]


class Upserted(TypedDict):
    """The rows of an upsert."""

    upsert_count: int
    ids: list[Id]


class Updated(TypedDict):
    """The rows of an update."""

    update_count: int
    ids: list[Id]


class Deleted(TypedDict):
    """How many rows existed and were deleted."""

    delete_count: int
