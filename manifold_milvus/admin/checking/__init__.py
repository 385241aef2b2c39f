"""Trying a Milvus with this library, for an administrator who must trust the pair."""
