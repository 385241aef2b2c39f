"""Exact geodesic nearest-neighbour search in Milvus."""

import logging
from importlib.metadata import version

from manifold_milvus.adapters.report import embedding_report
from manifold_milvus.aio import AsyncManifoldClient
from manifold_milvus.client import ManifoldClient
from manifold_milvus.errors import (
    AccessDeniedError,
    CollectionBusyError,
    CollectionError,
    CollectionExistsError,
    CollectionNotFoundError,
    ConvergenceError,
    DamagedDataError,
    DuplicateIdError,
    InvalidInputError,
    InvalidPointError,
    ManifoldMilvusError,
    PartialWriteError,
    SpecError,
    StoreError,
)
from manifold_milvus.manifolds import (
    HPD,
    SPD,
    Correlation,
    Elastic,
    Euclidean,
    Grassmann,
    Hyperbolic,
    Kendall,
    Manifold,
    Pose,
    Product,
    Rotation,
    Sphere,
    Stiefel,
    align,
    cumulative_mean,
    karcher_mean,
    recentre,
)
from manifold_milvus.search.results import SearchResults
from manifold_milvus.snapshot import Snapshot
from manifold_milvus.warming import warm_up

__version__ = version("manifold-milvus")
__all__ = [
    "HPD",
    "SPD",
    "AccessDeniedError",
    "AsyncManifoldClient",
    "CollectionBusyError",
    "CollectionError",
    "CollectionExistsError",
    "CollectionNotFoundError",
    "ConvergenceError",
    "Correlation",
    "DamagedDataError",
    "DuplicateIdError",
    "Elastic",
    "Euclidean",
    "Grassmann",
    "Hyperbolic",
    "InvalidInputError",
    "InvalidPointError",
    "Kendall",
    "Manifold",
    "ManifoldClient",
    "ManifoldMilvusError",
    "PartialWriteError",
    "Pose",
    "Product",
    "Rotation",
    "SearchResults",
    "Snapshot",
    "SpecError",
    "Sphere",
    "Stiefel",
    "StoreError",
    "align",
    "cumulative_mean",
    "embedding_report",
    "karcher_mean",
    "recentre",
    "warm_up",
]

logging.getLogger(__name__).addHandler(logging.NullHandler())
