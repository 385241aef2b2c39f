"""Locality-sensitive hashes of index vectors (Turaga and Chellappa 2010, equations 14 and 15)."""

from typing import Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat

from manifold_milvus.arrays import Array, FrozenModel, PackedArray, blocks
from manifold_milvus.errors import InvalidInputError

_MOST_DIRECTION_NUMBERS = 2**23
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class HashParams(FrozenModel):
    """``K`` hashes a table in ``L`` tables. ``width`` is the p-stable bucket, a geodesic length."""

    K: int = Field(default=16, ge=1, le=256)
    L: int = Field(default=10, ge=1, le=256)
    family: Literal["sign", "pstable"] = "sign"
    width: PositiveFloat | None = None
    seed: int = Field(default=0, ge=0)


class Hashes(FrozenModel):
    """The drawn directions are stored, because a seed gives other numbers in another NumPy."""

    directions: PackedArray
    offsets: PackedArray
    width: PositiveFloat | None

    @classmethod
    def draw(cls, params: HashParams, dim: int, unit: float) -> Self:
        if dim * params.K * params.L > _MOST_DIRECTION_NUMBERS:
            raise InvalidInputError(
                f"K·L·dim = {params.K}·{params.L}·{dim} is above {_MOST_DIRECTION_NUMBERS}; "
                "lower K or L, or use HNSW"
            )
        if (params.family == "pstable") != (params.width is not None):
            raise InvalidInputError(
                'family="pstable" and width go together; '
                "about four times the distance to a near neighbour is a good width"
            )
        random = np.random.default_rng(params.seed)
        return cls(
            directions=PackedArray.of(random.standard_normal((dim, params.L * params.K), "f4")),
            offsets=PackedArray.of(random.random((params.L, params.K))),
            width=params.width / unit if params.width else None,
        )

    @property
    def tables(self) -> int:
        return self.offsets.shape[0]

    def buckets(self, vectors: Array) -> Array:
        """One key a table for each vector. A key names its table, so keys can be pooled."""
        keys = np.tile(np.arange(1, self.tables + 1, dtype=np.uint64) * _MIXER, (len(vectors), 1))
        directions = self.directions.array.astype(float)
        for block in blocks(len(vectors), directions.shape[1]):
            projections = (vectors[block] @ directions).reshape(-1, *self.offsets.shape)
            if self.width is None:
                digits = projections > 0
            else:
                digits = np.floor(projections / self.width + self.offsets.array)
            for digit in np.moveaxis(digits.astype(np.int64).view(np.uint64), -1, 0):
                mixed = (keys[block] + digit) * _MIXER
                keys[block] = mixed ^ (mixed >> np.uint64(29))
        return (keys >> np.uint64(1)).astype(np.int64)
