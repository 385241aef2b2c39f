"""Search over HTTP. It needs the extra ``serve``."""

from manifold_milvus.extras import needs_extra

with needs_extra("serve"):
    from manifold_milvus.serve.app import create_app
    from manifold_milvus.serve.connections import Connection
    from manifold_milvus.serve.running import run

__all__ = ["Connection", "create_app", "run"]
