"""Trying a Milvus with this library, for an administrator who must trust the pair."""

from manifold_milvus.admin.checking.life_cycle import check

__all__ = ["check"]
