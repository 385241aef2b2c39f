"""Compiled Procrustes fits in the plane, where a turn is a complex number."""

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.kernels.jit import summing_kernel


@summing_kernel
def fitted_gaps(
    start: int, stop: int, x: Array, x_rows: Array, y: Array, y_rows: Array, out: Array
) -> None:
    """‖X − Y·R‖ at the best rotation R, for pairs of rows that hold (x, y) coordinates in turn."""
    for pair in range(start, stop):
        first, second = x[x_rows[pair]], y[y_rows[pair]]
        cosine = sine = unturned = turned = 0.0
        for i in range(len(first) // 2):
            a, b, c, d = first[2 * i], first[2 * i + 1], second[2 * i], second[2 * i + 1]
            cosine += a * c + b * d
            sine += b * c - a * d
            unturned += (a - c) ** 2 + (b - d) ** 2
        size = np.hypot(cosine, sine)
        cosine, sine = (cosine / size, sine / size) if size > 0 else (1.0, 0.0)
        for i in range(len(first) // 2):
            a, b, c, d = first[2 * i], first[2 * i + 1], second[2 * i], second[2 * i + 1]
            turned += (a - cosine * c + sine * d) ** 2 + (b - sine * c - cosine * d) ** 2
        out[pair] = np.sqrt(min(turned, unturned))  # so that copies are at exactly zero
