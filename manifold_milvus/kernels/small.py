"""Compiled steps for points of a few numbers, on which NumPy and SciPy spend most of a query."""

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.kernels.jit import kernel

_SPLITTER = 2.0**27 + 1


@kernel
def depths(points: Array) -> Array:
    """1 − ‖x‖². Squares split into exact parts (Dekker), summed with their errors kept (Knuth)."""
    result = np.empty(len(points))
    for row in range(len(points)):
        total, error = 1.0, 0.0
        for value in points[row]:
            scaled = _SPLITTER * value
            high = scaled - (scaled - value)
            low = value - high
            error -= low * low
            for term in (-high * high, -2 * high * low):
                partial = total + term
                taken = partial - total
                error += (total - (partial - taken)) + (term - taken)
                total = partial
        result[row] = total + error
    return result


@kernel
def quaternions(matrices: Array) -> Array:
    """Of the rotations that are nearest to these matrices, as (x, y, z, w).

    That is the leading eigenvector of a symmetric matrix, which is 4qqᵀ for an exact rotation
    (Bar-Itzhack 2000). Each step of the power method gains as many digits as the input has.
    """
    result, outer, step = np.empty((len(matrices), 4)), np.empty((4, 4)), np.empty(4)
    for row in range(len(matrices)):
        m, q = matrices[row], result[row]
        outer[3, 3] = 1 + m[0, 0] + m[1, 1] + m[2, 2]
        largest = 3
        for i in range(3):
            j, k = (i + 1) % 3, (i + 2) % 3
            outer[i, i] = 1 + m[i, i] - m[j, j] - m[k, k]
            outer[i, j] = outer[j, i] = m[i, j] + m[j, i]
            outer[i, 3] = outer[3, i] = m[k, j] - m[j, k]
            if outer[i, i] > outer[largest, largest]:
                largest = i
        for i in range(4):
            q[i] = outer[largest, i]
        for _ in range(6):
            squares = 0.0
            for i in range(4):
                step[i] = 0.0
                for j in range(4):
                    step[i] += outer[i, j] * q[j]
                squares += step[i] ** 2
            for i in range(4):
                q[i] = step[i] / squares**0.5
    return result


@kernel
def rotation_matrices(unit_quaternions: Array) -> Array:
    result = np.empty((len(unit_quaternions), 3, 3))
    for row in range(len(unit_quaternions)):
        q = unit_quaternions[row]
        for i in range(3):
            j, k = (i + 1) % 3, (i + 2) % 3
            result[row, i, i] = q[3] ** 2 + q[i] ** 2 - q[j] ** 2 - q[k] ** 2
            result[row, i, j] = 2 * (q[i] * q[j] - q[k] * q[3])
            result[row, j, i] = 2 * (q[i] * q[j] + q[k] * q[3])
    return result
