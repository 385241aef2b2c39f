"""Files as one stream of points, aligned by their labels and joined to their ids and metadata."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from manifold_milvus import descriptors
from manifold_milvus.admin.importing.companions import Companions
from manifold_milvus.admin.importing.rows import Skipped, valid_points
from manifold_milvus.arrays import Array, Id
from manifold_milvus.errors import InvalidInputError, InvalidPointError
from manifold_milvus.formats.chunks import Chunk, FileError
from manifold_milvus.formats.files import StrPath, find_files, refuse_idle_options
from manifold_milvus.formats.names import label_order, listed
from manifold_milvus.formats.options import ReadOptions, WantedPoints
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice, as_choice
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


class Inputs:
    """It can be read again and again, and is read as the ``properties`` of a collection say."""

    def __init__(
        self,
        paths: Sequence[StrPath],
        manifold: Manifold | ManifoldChoice | str,
        options: ReadOptions | None = None,
        descriptor: str | None = None,
        properties: Mapping[str, str] = {},
        companions: Companions | None = None,
    ) -> None:
        # The collection's own descriptor by default, or raw landmarks could pass for its points.
        stored, options = properties.get(DESCRIPTOR_PROPERTY), options or ReadOptions()
        if stored and descriptor not in (None, "none", stored):
            raise InvalidInputError(f"the collection holds {stored} points; leave --descriptor out")
        self.descriptor = None if descriptor == "none" else descriptor or stored
        self.labels = json.loads(properties.get(LABELS_PROPERTY, "null"))
        # Which part of each file is read, as that tells a file's ranges of ids apart.
        self.part = json.dumps([options.key, list(options.columns), options.header])
        self._wanted = wanted = _wanted(as_choice(manifold), options, self.descriptor)
        self._companions = companions = companions or Companions(None, None, options)
        self.files, self.files_left_out = find_files(paths, companions.paths)
        heeded = ["id_column", "decimal"] if companions.has_table else []
        refuse_idle_options(self.files, wanted, heeded)
        if companions.id_column:  # the points need no column of that name
            self._wanted = replace(wanted, id_column=None, joined_by=companions.id_column)

    def __iter__(self) -> Iterator[Chunk]:
        position, renumber = 0, self._wanted.renumber
        for file in self.files:
            for chunk in map(self._aligned, file.chunks(self._wanted)):
                if self.descriptor:
                    chunk = _described(chunk, self.descriptor)
                chunk = self._companions.joined(chunk, file.name, position)
                if chunk.ids and (renumber or chunk.local_ids):
                    pairs = zip(chunk.ids, chunk.metadata or [{}] * len(chunk.ids), strict=True)
                    metadata = [{"file": file.name, "id_in_file": id_} | row for id_, row in pairs]
                    chunk = replace(chunk, ids=None, metadata=metadata)
                if chunk.ids is None and chunk.single and not renumber:
                    chunk = replace(chunk, ids=[file.name], ids_from="the file's name")
                yield chunk
                position += len(chunk.points)
        self._companions.require_match(position)

    def points(self, manifold: Manifold, skipped: Skipped = None) -> tuple[Array, list[Id]]:
        """The valid points, each with its id or else its position in the input."""
        stacks, names, position = [manifold.validate([])], list[Id](), 0
        for chunk in self:
            points, good = valid_points(manifold, chunk, skipped)
            stacks.append(points)
            names += [chunk.ids[row] if chunk.ids else position + row for row in good]
            position += len(chunk.points)
        return np.concatenate(stacks), names

    def _aligned(self, chunk: Chunk) -> Chunk:
        """In the order of the collection's labels, or else of the first file's."""
        own, family = list(chunk.labels or ()), self._wanted.family
        if (
            not own
            or len(set(own)) < len(own)
            or self._wanted.ignore_labels
            or family == "outlines"
        ):
            return chunk
        known = self.labels = self.labels or own
        if own == known:
            return chunk
        if order := label_order(own, known):
            points = chunk.points[:, order]
            points = points[:, :, order] if family == "square" else points
            return chunk.changed(points, "ordered by label")
        # Such as f1, f2, … and V1, V2, …, or what Slicer makes of each file's name: mere positions.
        stems = [{re.sub(r"\d+$", "", label).lower() for label in side} for side in (own, known)]
        if len(own) != len(known) or (len(stems[0]) == len(stems[1]) == 1 and stems[0] != stems[1]):
            return chunk
        strange, lacking = sorted(set(own) - set(known)), sorted(set(known) - set(own))
        raise FileError(
            chunk.source,
            f"has the labels {listed(strange)} where earlier points have {listed(lacking)}; rename "
            "them, or to go by position, pass `--ignore-labels`",
        )


def _wanted(choice: ManifoldChoice, options: ReadOptions, descriptor: str | None) -> WantedPoints:
    if descriptor in DESCRIPTORS:
        return WantedPoints(**vars(options), family=_FAMILIES[descriptor])
    if descriptor:
        raise InvalidInputError(f"descriptor must be one of {[*DESCRIPTORS]}, not {descriptor!r}")
    axes, family = choice.axes, _FAMILIES.get(choice.kind, "other")
    sizes = tuple(choice.fields.get(axis) if isinstance(axis, str) else axis for axis in axes)
    if axes == ("n", "n"):
        family = "square"
    elif choice.kind == "rotation":
        family = "rotation" if axes == (3, 3) else "quaternion"
    given: Any = vars(options) | {"shape": options.shape or (None if None in sizes else sizes)}
    keeps_size = bool(choice.fields.get("size"))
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
    return chunk.changed(points, f"through {descriptor}", problems=problems)


def read_points(
    paths: Sequence[StrPath],
    manifold: Manifold,
    options: ReadOptions | None = None,
    descriptor: str | None = None,
) -> Array:
    """All points of some files and folders as one valid stack.

    The arguments and the errors are those of `import_files`.
    """
    return Inputs(paths, manifold, options, descriptor).points(manifold)[0]
