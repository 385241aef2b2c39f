"""Shortest rotations that carry the first k coordinate axes onto a given frame.

A rotation V is fixed in its first k columns and free in the rest. Turning the free columns until
the lower right block of log V vanishes gives a Stiefel geodesic (Zimmermann 2017, with the
Sylvester step of Zimmermann and Hüper 2022).
"""

import numpy as np
from scipy.linalg import expm, schur

from manifold_milvus.arrays import Array, norms
from manifold_milvus.errors import ConvergenceError
from manifold_milvus.kernels.frames import polar_factor
from manifold_milvus.kernels.symmetric import adjoint, compose

_TOLERANCE = 1e-11
_FAST_STEPS = 60
_STURDY_STEPS = 2000
_STURDY_STARTS = 4
# Nearer to a half turn, the eigenvalues of the symmetric part no longer resolve the angle.
_HALF_TURN = -0.999


def shortest_generators(frames: Array) -> Array:
    """Skew matrices G, zero in the lower right block, with ``expm(G)[:, :k]`` equal to ``frames``.

    ``frames`` has shape (count, m, k) and orthonormal columns, with m > k.
    """
    count, m, k = frames.shape
    rotations = _complete(frames)
    generators = np.full((count, m, m), np.nan)
    active = np.arange(count)
    for _ in range(_FAST_STEPS):
        logs, resolved = _fast_logs(rotations[active])
        done = resolved & (norms(logs[:, k:, k:], (-2, -1)) < _TOLERANCE)
        generators[active[done]] = logs[done]
        going = resolved & ~done
        active = active[going]
        if not len(active):
            break
        rotations[active, :, k:] = rotations[active, :, k:] @ _sylvester_turn(logs[going], k)
    for row in np.flatnonzero(np.isnan(generators[:, 0, 0])):
        generators[row] = sturdy_generator(rotations[row], k)
    return generators


def sturdy_generator(rotation: Array, k: int) -> Array:
    """The shortest generator found by descent from ``rotation`` and a few fixed turns of it."""
    free = len(rotation) - k
    random = np.random.default_rng(0).normal(size=(_STURDY_STARTS - 1, free, free))
    turns = [np.eye(free), *polar_factor(random, proper=True)]
    found = [log for turn in turns if (log := _descend(_turned(rotation, turn), k)) is not None]
    if not found:
        raise ConvergenceError('no Stiefel geodesic was found for a pair; use metric="chordal"')
    return min(found, key=lambda log: float(np.sum(log**2)))


def _complete(frames: Array) -> Array:
    """Extend each frame to the rotation that is nearest to the identity."""
    k = frames.shape[-1]
    rest = np.linalg.qr(frames, mode="complete").Q[..., k:]
    rest[..., -1] *= np.sign(np.linalg.det(np.concatenate([frames, rest], axis=-1)))[:, None]
    rest = rest @ polar_factor(adjoint(rest[:, k:]), proper=True)
    return np.concatenate([frames, rest], axis=-1)


def _fast_logs(rotations: Array) -> tuple[Array, Array]:
    """log V = (θ / sin θ)(V − Vᵀ)/2, with cos θ from the symmetric part, and where that is safe."""
    cosines, vectors = np.linalg.eigh((rotations + adjoint(rotations)) / 2)
    stretch = 1 / np.sinc(np.arccos(cosines.clip(_HALF_TURN, 1)) / np.pi)
    logs = compose(vectors, stretch) @ (rotations - adjoint(rotations)) / 2
    return (logs - adjoint(logs)) / 2, cosines[:, 0] > _HALF_TURN


def _sylvester_turn(logs: Array, k: int) -> Array:
    normal, residual = logs[:, k:, :k], logs[:, k:, k:]
    values, vectors = np.linalg.eigh(normal @ adjoint(normal))
    curvature = np.maximum(1 - (values[:, :, None] + values[:, None, :]) / 12, 0.25)
    step = vectors @ (adjoint(vectors) @ residual @ vectors / curvature) @ adjoint(vectors)
    identity = np.eye(step.shape[-1])
    return np.asarray(np.linalg.solve(identity + step / 2, identity - step / 2))


def _descend(rotation: Array, k: int) -> Array | None:
    """Barzilai–Borwein descent on ‖log V‖², whose gradient is the lower right block."""
    log, rate = _schur_log(rotation), 1.0
    for _ in range(_STURDY_STEPS):
        gradient = log[k:, k:]
        if np.linalg.norm(gradient) < _TOLERANCE:
            return log
        trial = _turned(rotation, expm(-rate * gradient))
        trial_log = _schur_log(trial)
        # A rate of 1 always descends, because the group's curvature is not negative.
        if rate > 1 and np.sum(trial_log**2) > np.sum(log**2) + 1e-13:
            rate = max(1.0, rate / 4)
            continue
        change = np.sum(gradient * (gradient - trial_log[k:, k:])) / np.sum(gradient**2)
        rate = float(np.clip(rate / change, 1, 1e3)) if change > 0 else 4.0
        rotation, log = trial, trial_log
    return None


def _turned(rotation: Array, turn: Array) -> Array:
    k = len(rotation) - len(turn)
    return np.hstack([rotation[:, :k], rotation[:, k:] @ turn])


def _schur_log(rotation: Array) -> Array:
    """A real logarithm of any rotation, half turns included."""
    form, basis = schur(rotation)
    angles = np.zeros_like(form)
    planes = np.flatnonzero(np.diag(form, -1))
    sines = (form[planes + 1, planes] - form[planes, planes + 1]) / 2
    angles[planes + 1, planes] = np.arctan2(sines, form[planes, planes])
    flipped = np.setdiff1d(np.flatnonzero(np.diag(form) < 0), np.r_[planes, planes + 1])
    angles[flipped[1::2], flipped[::2]] = np.pi
    return np.asarray(basis @ (angles - angles.T) @ basis.T)
