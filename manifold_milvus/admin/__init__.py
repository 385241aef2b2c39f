"""What the ``manifold-milvus`` command does, as functions that take a ``ManifoldClient``."""

from manifold_milvus.admin.checking.life_cycle import check
from manifold_milvus.admin.evaluation import evaluate
from manifold_milvus.admin.exporting import export_collection
from manifold_milvus.admin.importing.inputs import read_points
from manifold_milvus.admin.importing.job import import_collection, import_files
from manifold_milvus.admin.reindexing import abort_reindex, reindex, set_index
from manifold_milvus.admin.verification import verify
from manifold_milvus.manifolds.choice import ManifoldChoice

__all__ = [
    "ManifoldChoice",
    "abort_reindex",
    "check",
    "evaluate",
    "export_collection",
    "import_collection",
    "import_files",
    "read_points",
    "reindex",
    "set_index",
    "verify",
]
