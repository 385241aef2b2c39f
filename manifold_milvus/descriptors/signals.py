"""Multichannel signals, shape (..., channels, samples) as in MNE and pyRiemann."""

import numpy as np
from numpy.typing import ArrayLike

from manifold_milvus.arrays import Array
from manifold_milvus.descriptors.inputs import finite_items, leading_directions
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.kernels.symmetric import adjoint, symmetrize


def signal_covariances(signals: ArrayLike) -> Array:
    """Covariances of (..., channels, samples) signals: points of ``SPD``, or if complex ``HPD``.

    Examples
    --------
    >>> signal_covariances(np.random.default_rng(0).normal(size=(10, 4, 256))).shape
    (10, 4, 4)
    """
    centred = _centred(signals, complex_ok=True)
    return symmetrize(centred @ adjoint(centred) / (centred.shape[-1] - 1))


def arma_subspace(signals: ArrayLike, order: int, horizon: int | None = None) -> Array:
    """The observability subspace of z[t+1] = A·z[t], f[t] = C·z[t], for (..., channels, samples) f.

    C holds the ``order`` leading principal axes and A is fitted by least squares (Doretto, Chiuso,
    Wu and Soatto 2003). The span of [C; CA; …; CAᵐ⁻¹], with m = ``horizon`` (by default ``order``,
    and at least 2), is a point of ``Grassmann(n=m * channels, k=order)``.

    Examples
    --------
    >>> arma_subspace(np.random.default_rng(0).normal(size=(10, 6, 100)), order=3).shape
    (10, 18, 3)
    """
    centred = _centred(signals)
    horizon = max(order, 2) if horizon is None else horizon
    if horizon < 1:
        raise InvalidInputError(f"horizon must be 1 or more, not {horizon}")
    output = leading_directions(centred, order, "lower the order")
    states = adjoint(output) @ centred
    transition = states[..., 1:] @ np.linalg.pinv(states[..., :-1])
    blocks = [output]
    while len(blocks) < horizon:
        blocks.append(blocks[-1] @ transition)
    return np.asarray(np.linalg.qr(np.concatenate(blocks, axis=-2)).Q)


def _centred(signals: ArrayLike, *, complex_ok: bool = False) -> Array:
    values = finite_items(signals, ("channels", "samples"), complex_ok=complex_ok)
    if values.shape[-1] < 2:
        raise InvalidInputError(f"the last axis must hold two samples or more: {values.shape}")
    # A constant channel must come out as exact zeros, which its rounded mean would not give.
    values = values - values[..., :1]
    return np.asarray(values - values.mean(axis=-1, keepdims=True))
