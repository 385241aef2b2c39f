"""Points to index vectors, each with the search radius that makes a proof possible."""

from manifold_milvus.adapters.base import Adapter
from manifold_milvus.adapters.embedding import EmbeddingAdapter
from manifold_milvus.adapters.fitting import fit_adapter
from manifold_milvus.adapters.log_map import LogMapAdapter

__all__ = ["Adapter", "EmbeddingAdapter", "LogMapAdapter", "fit_adapter"]
