"""Files as one stream of points, aligned by their labels and joined to their ids and metadata."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from manifold_milvus import descriptors
from manifold_milvus.admin.importing.checking import Piece, good_rows
from manifold_milvus.admin.importing.companions import Companions
from manifold_milvus.arrays import Array, Id
from manifold_milvus.errors import InvalidInputError, InvalidPointError
from manifold_milvus.formats import files
from manifold_milvus.formats.chunks import Chunk, FileError
from manifold_milvus.formats.files import File, StrPath
from manifold_milvus.formats.names import label_order, listed
from manifold_milvus.formats.options import ReadOptions, WantedPoints
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice, as_choice
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.names import DESCRIPTOR_PROPERTY, LABELS_PROPERTY

# Steps from the landmarks in a file to points.
DESCRIPTORS: dict[str, Callable[[Array], Array]] = {
    "affine-shape": descriptors.affine_shape,
    "elastic-shape": descriptors.elastic_shape,
}
_FAMILIES: dict[str | None, Any] = {
    "affine-shape": "landmarks",
    "elastic-shape": "outlines",
    "kendall": "landmarks",
    "pose": "pose",
}


@dataclass
class Inputs:
    """It can be read again and again. ``labels`` are the collection's, or else the first file's."""

    files: list[File]
    wanted: WantedPoints
    descriptor: str | None
    companions: Companions
    labels: Sequence[str] | None
    files_left_out: list[str]

    @classmethod
    def of(
        cls,
        paths: Sequence[StrPath],
        choice: ManifoldChoice,
        options: ReadOptions,
        descriptor: str | None = None,
        collection: Collection | None = None,
        ids: StrPath | None = None,
        metadata: StrPath | None = None,
    ) -> Self:
        wanted = _wanted(choice, options, descriptor)
        companions = Companions(ids, metadata, options)
        found, left_out = files.find_files(paths, companions.paths)
        files.refuse_idle_options(found, wanted, ["id_column", "decimal"] if metadata else [])
        if companions.id_column:  # the points need no column of that name
            wanted = replace(wanted, id_column=None, joined_by=companions.id_column)
        stored = collection.properties if collection else {}
        labels = json.loads(stored.get(LABELS_PROPERTY, "null"))
        return cls(found, wanted, descriptor, companions, labels, left_out)

    def __iter__(self) -> Iterator[Piece]:
        position = 0
        for file in self.files:
            start = 0
            for chunk in file.chunks(self.wanted):
                chunk = self._aligned(file.path, chunk)
                if self.descriptor:
                    chunk = _described(chunk, self.descriptor)
                chunk = self.companions.joined(chunk, file.name, position)
                if chunk.ids and (self.wanted.renumber or chunk.local_ids):
                    chunk = _without_ids(chunk, file.name)
                if chunk.ids is None and chunk.single and not self.wanted.renumber:
                    chunk = replace(chunk, ids=[file.name], ids_from="the file's name")
                yield Piece(str(file.path), file.path, start, chunk)
                start, position = start + len(chunk.points), position + len(chunk.points)
        self.companions.require_count(position)

    def _aligned(self, path: Path, chunk: Chunk) -> Chunk:
        own, wanted = list(chunk.labels or ()), self.wanted
        if (
            not own
            or len(set(own)) < len(own)
            or wanted.ignore_labels
            or wanted.family == "outlines"
        ):
            return chunk
        known = self.labels = self.labels or own
        if own == known:
            return chunk
        if order := label_order(own, known):
            points = chunk.points[:, order]
            points = points[:, :, order] if wanted.family == "square" else points
            return replace(
                chunk, points=points, points_from=f"{chunk.points_from}, ordered by label"
            )
        # Such as f1, f2, … and V1, V2, …, or what Slicer makes of each file's name: mere positions.
        stems = [{re.sub(r"\d+$", "", label).lower() for label in side} for side in (own, known)]
        if len(own) != len(known) or (len(stems[0]) == len(stems[1]) == 1 and stems[0] != stems[1]):
            return chunk
        strange, lacking = sorted(set(own) - set(known)), sorted(set(known) - set(own))
        raise FileError(
            path,
            f"has the labels {listed(strange)} where earlier points have {listed(lacking)}; rename "
            "them, or to go by position, pass `--ignore-labels`",
        )


def _wanted(choice: ManifoldChoice, options: ReadOptions, descriptor: str | None) -> WantedPoints:
    if descriptor:
        if descriptor not in DESCRIPTORS:
            raise InvalidInputError(
                f"descriptor must be one of {list(DESCRIPTORS)}, not {descriptor!r}"
            )
        return WantedPoints(**vars(options), family=_FAMILIES[descriptor])
    axes, family = choice.axes, _FAMILIES.get(choice.kind, "other")
    sizes = tuple(choice.fields.get(axis) if isinstance(axis, str) else axis for axis in axes)
    if axes == ("n", "n"):
        family = "square"
    elif choice.kind == "rotation":
        family = "rotation" if axes == (3, 3) else "quaternion"
    shape: Any = options.shape or (None if None in sizes else sizes)
    keeps_size = bool(choice.fields.get("size"))
    given = vars(options) | {"shape": shape}
    return WantedPoints(**given, rank=len(axes), family=family, keeps_size=keeps_size)


def _described(chunk: Chunk, descriptor: str) -> Chunk:
    describe, problems = DESCRIPTORS[descriptor], dict(chunk.problems)
    blank = describe(np.random.default_rng(0).random(chunk.points.shape[1:]))
    points = np.full((len(chunk.points), *blank.shape), np.nan)
    for row, landmarks in enumerate(chunk.points):
        try:
            points[row] = describe(landmarks)
        except InvalidPointError as error:
            problems.setdefault(row, error.problem)
    account = f"{chunk.points_from}, through {descriptor}"
    return replace(chunk, points=points, problems=problems, points_from=account)


def _without_ids(chunk: Chunk, name: str) -> Chunk:
    pairs = zip(chunk.ids or (), chunk.metadata or [{}] * len(chunk.points), strict=True)
    return replace(
        chunk, ids=None, metadata=[{"file": name, "id_in_file": i} | row for i, row in pairs]
    )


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
    """All points of some files and folders as one valid stack.

    The arguments and the errors are those of `import_files`.
    """
    inputs = Inputs.of(paths, as_choice(manifold), options or ReadOptions(), descriptor)
    return _named_points(inputs, manifold, None)[0]


def read_queries(
    collection: Collection,
    paths: Sequence[StrPath],
    options: ReadOptions,
    descriptor: str | None = None,
    skipped: list[dict[str, Any]] | None = None,
) -> tuple[Array, list[Id], list[str]]:
    """Points with their names, read as the collection's own were, and the files left out."""
    manifold, descriptor = collection.manifold, chosen_descriptor(collection, descriptor)
    inputs = Inputs.of(paths, as_choice(manifold), options, descriptor, collection)
    points, names = _named_points(inputs, manifold, skipped)
    return points, names, inputs.files_left_out


def _named_points(
    pieces: Iterable[Piece], manifold: Manifold, skipped: list[dict[str, Any]] | None
) -> tuple[Array, list[Id]]:
    """The valid points, each with its id or else its position in the input."""
    stacks, names, position = [manifold.validate([])], list[Id](), 0
    for piece in pieces:
        chunk, good = piece.chunk, good_rows(manifold, piece, skipped).tolist()
        if good:
            stacks.append(manifold.validate(chunk.points[good]))
        names += [chunk.ids[row] if chunk.ids else position + row for row in good]
        position += len(chunk.points)
    return np.concatenate(stacks), names
