"""What all pictures share."""

from os import PathLike
from typing import cast

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError


def save(ax: Axes, path: str | PathLike[str]) -> None:
    """Write the figure in the format of the path's suffix, as in ``recall.png``, and close it."""
    figure = cast(Figure, ax.figure)
    try:
        figure.savefig(path, dpi=150)
    except ValueError as error:
        raise InvalidInputError(f"cannot save {path}: {error}") from error
    finally:
        plt.close(figure)


def axes_for(ax: Axes | None, size: tuple[float, float] = (6, 4)) -> Axes:
    return plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def as_rows(name: str, given: ArrayLike, count: int) -> Array:
    numbers = np.asarray(given)
    if numbers.dtype == bool or not np.isin(numbers, np.arange(count)).all():
        raise InvalidInputError(f"{name} must hold whole numbers from 0 to {count - 1}")
    return numbers.astype(int)


def as_links(links: ArrayLike, count: int) -> Array:
    pairs = as_rows("links", links, count)
    if pairs.size and pairs.shape[1:] != (2,):
        raise InvalidInputError("links must be a list of pairs, such as [(0, 1), (1, 2)]")
    return pairs.reshape(-1, 2)


def flattest_view(vectors: Array) -> Array:
    """A (dims, 2) projection onto the plane through zero that lies closest to the vectors."""
    if vectors.shape[1] <= 2:
        return np.eye(vectors.shape[1], 2)
    view = np.linalg.eigh(vectors.T @ vectors).eigenvectors[:, [-1, -2]]
    # With each direction's largest entry positive, what was upright stays upright.
    return np.asarray(view * np.sign(view[np.abs(view).argmax(axis=0), [0, 1]]))
