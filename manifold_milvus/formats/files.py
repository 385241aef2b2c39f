"""Paths to readers, by suffix."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq

from manifold_milvus.errors import InvalidInputError
from manifold_milvus.formats import landmarks, named_arrays, numpy_files, parquet, poses
from manifold_milvus.formats.chunks import Chunk, FileError, reading
from manifold_milvus.formats.columns import by_name
from manifold_milvus.formats.json_files import read_json
from manifold_milvus.formats.layouts import read_table
from manifold_milvus.formats.options import ReadOptions, WantedPoints
from manifold_milvus.formats.points import completed
from manifold_milvus.formats.table import Table, plain_ids
from manifold_milvus.formats.text import open_text

StrPath = str | PathLike[str]


class Format(NamedTuple):
    """A reader, and the options that it heeds. Text is worth parsing only once."""

    read: Callable[[Path, WantedPoints], Iterator[Chunk]]
    options: tuple[str, ...] = ()
    is_text: bool = True


def _read_txt(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    with open_text(path) as stream:
        head = stream.read(2**16)
    if re.search(r"(?im)^\s*\[individuals\]", head):
        return landmarks.read_morphologika(path, wanted)
    is_colmaps = wanted.has_rotation_matrix and path.name.lower() == "images.txt"
    if is_colmaps or poses.COLMAP_HEADER in head.upper():
        return poses.read_colmap(path, wanted)
    if re.search(f"(?m)^{poses.G2O_VERTEX} ", head):
        return poses.read_g2o(path, wanted)
    return read_table(path, wanted)


_NAMED = "key", "id_column"
_TABLE = *_NAMED, "columns", "header", "decimal"
_TEXT = *_TABLE, "separator"
# The first suffix that a name ends in counts, so .mrk.json stands before .json.
_FORMATS = {
    ".npy": Format(numpy_files.read_npy, is_text=False),
    ".npz": Format(numpy_files.read_npz, _NAMED, is_text=False),
    ".fvecs": Format(numpy_files.read_fvecs, is_text=False),
    ".mat": Format(named_arrays.read_mat, _NAMED, is_text=False),
    ".h5 .hdf5": Format(named_arrays.read_hdf5, _NAMED, is_text=False),
    ".nii .nii.gz": Format(named_arrays.read_nifti, is_text=False),
    ".parquet": Format(parquet.read_parquet, (*_NAMED, "columns"), is_text=False),
    ".csv .tsv .vec .emb .tum": Format(read_table, _TEXT),
    ".txt": Format(_read_txt, _TEXT),
    ".xlsx": Format(read_table, _TABLE),
    ".mrk.json .json .jsonl .ndjson": Format(read_json, _NAMED),
    ".g2o": Format(poses.read_g2o),
    ".pts": Format(landmarks.read_pts),
    ".tps": Format(landmarks.read_tps, ("id_column", "curves", "unscaled")),
    ".nts": Format(landmarks.read_nts),
    ".fcsv": Format(landmarks.read_fcsv),
}
FORMATS = {suffix: own for suffixes, own in _FORMATS.items() for suffix in suffixes.split()}
_NOTES = re.compile(r"(read_?me|licen[cs]e|notes?|changes|changelog)\.txt", re.IGNORECASE)


class File(NamedTuple):
    """``name`` is its path within its folder, without the suffix."""

    path: Path
    name: str
    format: Format

    def chunks(self, wanted: WantedPoints) -> Iterator[Chunk]:
        start = 0
        with reading(self.path):
            for chunk in self.format.read(self.path, wanted):
                yield replace(completed(chunk, wanted), source=str(self.path), start=start)
                start += len(chunk.points)


def find_files(
    paths: Sequence[StrPath], companions: Sequence[Path] = ()
) -> tuple[list[File], list[str]]:
    """The files of points, and the other visible files of their folders but for ``companions``."""
    found, left_out = dict[Path, File](), list[str]()
    for given in dict.fromkeys(map(Path, paths)):
        if not given.exists():
            raise FileError(given, "does not exist")
        inside = _visible_files(given, companions) if given.is_dir() else {given: given.name}
        others = []
        for path, name in inside.items():
            suffix = next(filter(name.lower().endswith, FORMATS), None)
            if suffix and (path == given or not _NOTES.fullmatch(path.name)):
                file = File(path, name[: -len(suffix)], FORMATS[suffix])
                # One may be named, and lie in a named folder too.
                found.setdefault(path.parent.resolve() / path.name, file)
            else:
                others.append(str(path))
        if len(others) == len(inside):
            raise FileError(given, f"has no points under a known suffix: {' '.join(FORMATS)}")
        left_out += others
    if not found:
        raise InvalidInputError("no file was given")
    return list(found.values()), left_out


def _visible_files(folder: Path, companions: Sequence[Path]) -> dict[Path, str]:
    return {
        file: name
        for file in sorted(folder.rglob("*"))
        if not re.search("(^|/)[.~]", name := file.relative_to(folder).as_posix())
        if file.is_file() and not any(map(file.samefile, companions))
    }


def refuse_idle_options(files: Sequence[File], wanted: WantedPoints, others: Sequence[str]) -> None:
    heeded = {*others, *(option for file in files for option in file.format.options)}
    applies = {
        **dict.fromkeys(["shape", "ignore_labels", "renumber"], True),
        **dict.fromkeys(["triangle", "unit_diagonal", "fisher_z"], wanted.family == "square"),
        "missing": wanted.has_landmarks,
        "unscaled": wanted.keeps_size and "unscaled" in heeded,
        "quaternion": wanted.has_rotations and not wanted.euler,
        "euler": wanted.has_rotations,
        "degrees": wanted.euler,
    }
    for option in fields(ReadOptions):
        name, value = option.name, getattr(wanted, option.name)
        if value not in (option.default, []) and not applies.get(name, name in heeded):
            flag = "no-header" if value is False else name.replace("_", "-")
            raise InvalidInputError(f"--{flag} does not apply to these {wanted}; leave it out")


def exported_spec(path: Path) -> Any:
    """What an export says about the collection that it came from. Other files give None."""
    read = {".npz": numpy_files.npz_spec, ".parquet": parquet.parquet_spec}.get(path.suffix.lower())
    return read(path) if read else None


def read_columns(path: Path, options: ReadOptions) -> dict[str, list[Any]]:
    """A table of metadata with a header, by column. Row names come under the name id."""
    with reading(path):
        if path.suffix.lower() == ".parquet":
            found = pq.read_table(path)
            index = {name: list(own) for name, own in parquet.range_index(path).items()}
            return index | {name: parquet.plain_values(found[name]) for name in found.column_names}
        table = Table(path, ReadOptions(header=True, decimal=options.decimal), of_labels=True)
        rows = list(table.rows())
        names = table.all_names(rows)
        if not table.names[0] and table.kinds[0] == "text" and "id" not in map(str.lower, names):
            names[0] = "id"
        table.survey(rows, range(len(names)))
        return {n: table.values(rows, c) for n, c in by_name(names, range(len(names))).items()}


def read_ids(path: Path) -> list[Any]:
    """A .npy vector, or text with one id a line."""
    with reading(path):
        if path.suffix.lower() == ".npy":
            return list(np.lib.format.open_memmap(path, "r").ravel().tolist())
        with open_text(path) as stream:
            ids = [id_ for line in stream if (id_ := line.strip(" \t\n"))]
        return plain_ids(ids, ids)
