"""Raw data to points of a manifold. Every function takes one item or a stack of them.

Input that has the wrong shape, or is not finite, raises ``InvalidInputError``.
"""

from manifold_milvus.descriptors.densities import histogram_to_sphere, warp_to_sphere
from manifold_milvus.descriptors.matrices import correlation_matrices, floor_eigenvalues
from manifold_milvus.descriptors.outlines import elastic_outline, elastic_shape
from manifold_milvus.descriptors.regions import random_windows, region_covariances, texture_features
from manifold_milvus.descriptors.signals import arma_subspace, signal_covariances
from manifold_milvus.descriptors.subspaces import affine_shape, image_set_subspace

__all__ = [
    "affine_shape",
    "arma_subspace",
    "correlation_matrices",
    "elastic_outline",
    "elastic_shape",
    "floor_eigenvalues",
    "histogram_to_sphere",
    "image_set_subspace",
    "random_windows",
    "region_covariances",
    "signal_covariances",
    "texture_features",
    "warp_to_sphere",
]
