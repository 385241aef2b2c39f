"""Files as the points of a manifold whose sizes may still be unknown."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from manifold_milvus import descriptors
from manifold_milvus.admin.labels import LabelledSources
from manifold_milvus.admin.screening import sound_rows
from manifold_milvus.arrays import Array, Id
from manifold_milvus.errors import InvalidInputError, InvalidPointError
from manifold_milvus.formats.files import StrPath, find_files, open_file
from manifold_milvus.formats.source import Chunk, ReadOptions, Source
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice, as_choice
from manifold_milvus.store.collection import Collection

DESCRIPTOR_PROPERTY = "manifold_milvus.descriptor"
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
    options = replace(options, outlines=descriptor == "elastic-shape")
    sources = [open_file(path, own_id, options) for path, own_id in find_files(paths)]
    if descriptor is None:
        return sources
    return [_described(source, DESCRIPTORS[descriptor]) for source in sources]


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


def chosen_descriptor(collection: Collection | None, wanted: str | None) -> str | None:
    """The collection's own descriptor by default, or raw landmarks could pass for its points."""
    stored = collection.properties.get(DESCRIPTOR_PROPERTY) if collection else None
    if stored and wanted not in (None, "none", stored):
        raise InvalidInputError(f"the collection holds {stored} points; leave --descriptor out")
    return None if wanted == "none" else wanted or stored


def read_points(
    paths: Sequence[StrPath],
    manifold: Manifold,
    options: ReadOptions | None = None,
    descriptor: str | None = None,
) -> Array:
    """All points of some files and folders as one valid stack."""
    return read_named_points(paths, manifold, options or ReadOptions(), descriptor, None)[0]


def read_named_points(
    paths: Sequence[StrPath],
    manifold: Manifold,
    options: ReadOptions,
    descriptor: str | None,
    skipped: list[dict[str, Any]] | None,
) -> tuple[Array, list[Id]]:
    """The valid points, each with its id or else its position in the input."""
    stacks, position = [manifold.validate([])], 0
    names: list[Id] = []
    sources = open_sources(paths, as_choice(manifold), options, descriptor)
    for piece in LabelledSources(sources, options):
        chunk, good = piece.chunk, sound_rows(manifold, piece, skipped).tolist()
        if good:
            stacks.append(manifold.validate(chunk.points[good]))
        names += [chunk.ids[row] if chunk.ids else position + row for row in good]
        position += len(chunk.points)
    return np.concatenate(stacks), names
