"""Batched arithmetic on small matrices. Nothing here knows of manifolds."""
