"""Files as one stream of points, aligned by their labels and joined to their ids and metadata."""

import json
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, Self

import numpy as np

from manifold_milvus import descriptors
from manifold_milvus.admin.importing.checking import Piece, good_rows
from manifold_milvus.admin.importing.companions import Companions
from manifold_milvus.arrays import Array, Id
from manifold_milvus.errors import InvalidInputError, InvalidPointError
from manifold_milvus.formats import files
from manifold_milvus.formats.chunks import Chunk, FileError
from manifold_milvus.formats.files import File, StrPath
from manifold_milvus.formats.names import listed
from manifold_milvus.formats.options import ReadOptions, WantedPoints
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice, as_choice
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.names import DESCRIPTOR_PROPERTY, LABELS_PROPERTY

ID_IN_FILE = "id_in_file"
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
    descriptor: str | None = None
    companions: Companions = field(default_factory=Companions)
    labels: Sequence[str] | None = None
    files_left_out: list[str] = field(default_factory=list)
    # The files whose own ids become metadata, so that their rows are counted instead.
    renumbered: set[Path] = field(default_factory=set)
    _spool: IO[bytes] | None = None
    _spooled: dict[Path, list[int]] = field(default_factory=dict)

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
        is_one_table = len(found) == 1 and "id_column" in found[0].format.options
        if companions.id_column and not is_one_table:  # the points need no column of that name
            wanted = replace(wanted, id_column=None)
        stored = collection.properties if collection else {}
        labels = json.loads(stored.get(LABELS_PROPERTY, "null"))
        return cls(found, wanted, descriptor, companions, labels, left_out)

    def __iter__(self) -> Iterator[Piece]:
        position = 0
        for file in self.files:
            start = 0
            for chunk in self._chunks(file):
                chunk = self.companions.joined(chunk, file.name, position)
                is_counted = self.wanted.renumber or chunk.local_ids or file.path in self.renumbered
                if chunk.ids and is_counted:
                    chunk = _without_ids(chunk, file.name)
                if chunk.ids is None and chunk.single and not self.wanted.renumber:
                    chunk = replace(chunk, ids=[file.name], ids_from="the file's name")
                yield Piece(str(file.path), file.path, start, chunk)
                start, position = start + len(chunk.points), position + len(chunk.points)
        self.companions.require_count(position)

    def close(self) -> None:
        if self._spool:
            self._spool.close()

    def _chunks(self, file: File) -> Iterator[Chunk]:
        """Text is parsed once, and waits in a nameless temporary file for the later passes."""
        if not file.format.is_text:
            yield from map(partial(self._prepared, file.path), file.chunks(self.wanted))
            return
        spool = self._spool = self._spool or TemporaryFile()  # noqa: SIM115
        if file.path not in self._spooled:
            places = []
            for chunk in map(partial(self._prepared, file.path), file.chunks(self.wanted)):
                places.append(spool.seek(0, 2))
                pickle.dump(chunk, spool)
                yield chunk
            self._spooled[file.path] = places
            return
        for place in self._spooled[file.path]:
            spool.seek(place)
            yield pickle.load(spool)

    def _prepared(self, path: Path, chunk: Chunk) -> Chunk:
        labels = list(chunk.labels or ())
        if labels and len(set(labels)) == len(labels) and not self.wanted.ignore_labels:
            self.labels = self.labels or labels
            chunk = _aligned(path, chunk, self.labels, both_axes=self.wanted.family == "square")
        return _described(chunk, self.descriptor) if self.descriptor else chunk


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


def _aligned(path: Path, chunk: Chunk, labels: Sequence[str], *, both_axes: bool) -> Chunk:
    own = {label.casefold(): place for place, label in enumerate(chunk.labels or ())}
    known = [label.casefold() for label in labels]
    if list(own) == known:
        return chunk
    if own.keys() == set(known):
        order = [own[label] for label in known]
        points = chunk.points[:, order][:, :, order] if both_axes else chunk.points[:, order]
        return replace(chunk, points=points, points_from=f"{chunk.points_from}, reordered by label")
    # Such as f1, f2, … and V1, V2, …, or what Slicer makes of each file's name: mere positions.
    stems = [{re.sub(r"\d+$", "", label) for label in side} for side in (own, known)]
    if len(own) != len(known) or (len(stems[0]) == len(stems[1]) == 1 and stems[0] != stems[1]):
        return chunk
    strange, lacking = sorted(own.keys() - set(known)), sorted(set(known) - own.keys())
    raise FileError(
        path,
        f"has the labels {listed(strange)} where earlier points have {listed(lacking)}; rename "
        "them, or to go by position, pass `--ignore-labels`",
    )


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
        chunk, ids=None, metadata=[{"file": name, ID_IN_FILE: i} | row for i, row in pairs]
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

    Parameters
    ----------
    paths : list of str or path
        Files and folders.
    manifold : Manifold
        The space that the points lie in.
    options : ReadOptions, optional
        What settles an ambiguous file.
    descriptor : str, optional
        "affine-shape" or "elastic-shape".
        Turns landmarks or outlines into points.

    Returns
    -------
    ndarray, shape (n_points, *point_shape)
        The points.

    Raises
    ------
    InvalidInputError
        If a file cannot be read, or can be read in two ways. Nothing is written.
    """
    inputs = Inputs.of(paths, as_choice(manifold), options or ReadOptions(), descriptor)
    with closing(inputs):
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
    with closing(inputs):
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
