"""Files as the points of a manifold whose sizes may still be unknown."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from manifold_milvus import descriptors
from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError, InvalidPointError
from manifold_milvus.formats.files import StrPath, find_files, open_file
from manifold_milvus.formats.source import Chunk, ReadOptions, Source
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice, as_choice

# Steps from the landmarks in a file to points.
DESCRIPTORS: dict[str, Callable[[Array], Array]] = {
    "affine-shape": descriptors.affine_shape,
    "elastic-shape": descriptors.elastic_shape,
}


def open_sources(
    paths: Sequence[StrPath], choice: ManifoldChoice, options: ReadOptions, descriptor: str | None
) -> list[Source]:
    """One source a file, read with all that is known about the shape of a point."""
    if descriptor is None:
        axes = choice.axes
        sizes = [choice.fields.get(axis) if isinstance(axis, str) else axis for axis in axes]
        known = tuple(size for size in sizes if size is not None)
        shape = options.shape or (known if len(known) == len(axes) else None)
        options = replace(options, rank=len(axes), square=len(set(axes)) < len(axes), shape=shape)
    elif descriptor not in DESCRIPTORS:
        raise InvalidInputError(
            f"descriptor must be one of {list(DESCRIPTORS)}, not {descriptor!r}"
        )
    sources = [open_file(path, own_id, options) for path, own_id in find_files(paths)]
    return (
        [_described(source, DESCRIPTORS[descriptor]) for source in sources]
        if descriptor
        else sources
    )


def _described(source: Source, describe: Callable[[Array], Array]) -> Source:
    def chunks() -> Iterator[Chunk]:
        for chunk in source.chunks():
            problems = dict(chunk.problems)
            blank = describe(np.random.default_rng(0).random(chunk.points.shape[1:]))
            points = np.full((len(chunk.points), *blank.shape), np.nan)
            for row, landmarks in enumerate(chunk.points):
                try:
                    points[row] = describe(landmarks)
                except InvalidPointError as error:
                    problems.setdefault(row, error.problem)
            yield replace(chunk, points=points, problems=problems)

    return replace(source, chunks=chunks)


def chunk_problems(manifold: Manifold, chunk: Chunk) -> dict[int, str]:
    """What is wrong with each bad row, in order."""
    if chunk.points.shape[1:] != manifold.point_shape:
        problem = (
            f"has shape {chunk.points.shape[1:]}, and {manifold!r} takes {manifold.point_shape}"
        )
        return dict.fromkeys(range(len(chunk.points)), problem)
    return dict(sorted((manifold.problems(chunk.points) | dict(chunk.problems)).items()))


def bad_point(source: Source, row: int, problem: str) -> InvalidPointError:
    return InvalidPointError(row, f"of {source.name} {problem}")


def read_points(
    paths: Sequence[StrPath],
    manifold: Manifold,
    options: ReadOptions | None = None,
    descriptor: str | None = None,
) -> Array:
    """All points of some files and folders as one valid stack."""
    stacks = [manifold.validate([])]
    for source in open_sources(paths, as_choice(manifold), options or ReadOptions(), descriptor):
        start = 0
        for chunk in source.chunks():
            for row, problem in chunk_problems(manifold, chunk).items():
                raise bad_point(source, start + row, problem)
            stacks.append(manifold.validate(chunk.points))
            start += len(chunk.points)
    return np.concatenate(stacks)
