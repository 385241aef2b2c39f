"""Exact geodesic nearest-neighbour search in Milvus. ``__init__.pyi`` lists the public names."""

import logging
from importlib.metadata import version

import lazy_loader

# Each is imported at its first use, so that the command can start, and be interrupted, at once.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = version("manifold-milvus")

logging.getLogger(__name__).addHandler(logging.NullHandler())
