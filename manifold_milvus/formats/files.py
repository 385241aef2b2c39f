"""Paths to readers, by suffix."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from manifold_milvus.errors import InvalidInputError, ManifoldMilvusError
from manifold_milvus.formats import (
    containers,
    json_files,
    landmarks,
    layouts,
    morphologika,
    nts,
    numpy_files,
    parquet,
    pose_files,
    slicer,
    tps,
)
from manifold_milvus.formats.chunks import Chunk, FileError
from manifold_milvus.formats.columns import metadata_columns
from manifold_milvus.formats.options import ReadOptions, WantedPoints
from manifold_milvus.formats.points import completed
from manifold_milvus.formats.table import Table
from manifold_milvus.formats.text import open_text, sheet_rows, text_rows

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
        return morphologika.read_morphologika(path, wanted)
    is_colmaps = wanted.has_rotation_matrix and path.name.lower() == "images.txt"
    if is_colmaps or pose_files.COLMAP_HEADER in head.upper():
        return pose_files.read_colmap(path, wanted)
    if re.search(r"(?m)^VERTEX_SE3:QUAT ", head):
        return pose_files.read_g2o(path, wanted)
    return layouts.read_text_table(path, wanted)


_NAMED = "key", "id_column"
_TABLE = *_NAMED, "columns", "header", "decimal"
_TEXT = *_TABLE, "separator"
_DELIMITED = Format(layouts.read_text_table, _TEXT)
_HDF5 = Format(containers.read_hdf5, _NAMED, is_text=False)
_NIFTI = Format(containers.read_nifti, is_text=False)
_JSON = Format(json_files.read_json, _NAMED)
# The first suffix that a name ends in counts, so .mrk.json stands before .json.
FORMATS = {
    ".npy": Format(numpy_files.read_npy, is_text=False),
    ".npz": Format(numpy_files.read_npz, _NAMED, is_text=False),
    ".fvecs": Format(numpy_files.read_fvecs, is_text=False),
    ".mat": Format(containers.read_mat, _NAMED, is_text=False),
    ".h5": _HDF5,
    ".hdf5": _HDF5,
    ".nii": _NIFTI,
    ".nii.gz": _NIFTI,
    ".parquet": Format(parquet.read_parquet, (*_NAMED, "columns"), is_text=False),
    ".csv": _DELIMITED,
    ".tsv": _DELIMITED,
    ".vec": _DELIMITED,
    ".emb": _DELIMITED,
    ".tum": Format(layouts.read_tum, _TEXT),
    ".txt": Format(_read_txt, _TEXT),
    ".xlsx": Format(layouts.read_sheet, _TABLE),
    ".mrk.json": _JSON,
    ".json": _JSON,
    ".jsonl": _JSON,
    ".ndjson": _JSON,
    ".g2o": Format(pose_files.read_g2o),
    ".pts": Format(landmarks.read_pts),
    ".tps": Format(tps.read_tps, ("id_column", "curves", "unscaled")),
    ".nts": Format(nts.read_nts),
    ".fcsv": Format(slicer.read_fcsv),
}
_NOTES = re.compile(r"(read_?me|licen[cs]e|notes?|changes|changelog)\.txt", re.IGNORECASE)


class File(NamedTuple):
    """``name`` is its path within its folder, without the suffix."""

    path: Path
    name: str
    format: Format

    def chunks(self, wanted: WantedPoints) -> Iterator[Chunk]:
        with reading(self.path):
            for chunk in self.format.read(self.path, wanted):
                if chunk.points.dtype.kind not in "biufc":
                    raise FileError(self.path, f"holds {chunk.points.dtype} values, not numbers")
                yield completed(self.path, chunk, wanted)


def find_files(
    paths: Sequence[StrPath], companions: Sequence[Path] = ()
) -> tuple[list[File], list[str]]:
    """The files of points, and the other visible files of their folders but for ``companions``."""
    found, left_out = dict[Path, File](), list[str]()
    for path in dict.fromkeys(map(Path, paths)):
        if not path.exists():
            raise FileError(path, "does not exist")
        if path.is_dir():
            inside = _visible_files(path, companions)
            files = [_file(own, path) for own in inside if not _NOTES.fullmatch(own.name)]
        else:
            inside, files = [path], [_file(path, path.parent)]
        readable = [file for file in files if file]
        if not readable:
            raise FileError(path, f"has no points under a known suffix: {' '.join(FORMATS)}")
        for file in readable:  # one may be named, and lie in a named folder too
            found.setdefault(file.path.parent.resolve() / file.path.name, file)
        left_out += map(str, sorted(set(inside) - {file.path for file in readable}))
    if not found:
        raise InvalidInputError("no file was given")
    return list(found.values()), left_out


def _visible_files(folder: Path, companions: Sequence[Path]) -> list[Path]:
    return [
        file
        for file in sorted(folder.rglob("*"))
        if file.is_file()
        and not any(part[0] in ".~" for part in file.relative_to(folder).parts)
        and not any(map(file.samefile, companions))
    ]


def _file(path: Path, folder: Path) -> File | None:
    suffix = next((known for known in FORMATS if path.name.lower().endswith(known)), None)
    name = path.relative_to(folder).as_posix()
    return File(path, name[: -len(suffix)], FORMATS[suffix]) if suffix else None


def refuse_idle_options(
    files: Sequence[File], wanted: WantedPoints, others: Sequence[str] = ()
) -> None:
    heeded = {"shape", "ignore_labels", "renumber", *others}
    heeded.update(*(file.format.options for file in files))
    if wanted.family == "square":
        heeded.update(["triangle", "unit_diagonal", "fisher_z"])
    if wanted.has_landmarks:
        heeded.add("missing")
    if wanted.has_rotations:
        heeded.update(["quaternion", "euler"])
    if not wanted.keeps_size:
        heeded.discard("unscaled")
    if wanted.euler:
        heeded.add("degrees")
        heeded.discard("quaternion")
    for option in fields(ReadOptions):
        value = getattr(wanted, option.name)
        is_given = value not in (option.default, [])
        if is_given and option.name not in heeded:
            flag = "no-header" if value is False else option.name.replace("_", "-")
            raise InvalidInputError(f"--{flag} does not apply to these {wanted}; leave it out")


def exported_spec(path: Path) -> dict[str, Any] | None:
    """What an export says about the collection that it came from."""
    read = {".npz": numpy_files.npz_spec, ".parquet": parquet.parquet_spec}.get(path.suffix.lower())
    with reading(path):
        return read(path) if read and path.is_file() else None


def read_columns(path: Path, options: ReadOptions) -> dict[str, list[Any]]:
    """A table of metadata with a header, by column. Row names come under the name id."""
    with reading(path):
        if path.suffix.lower() == ".parquet":
            found = pq.read_table(path)
            return {name: parquet.plain_values(found[name]) for name in found.column_names}
        options = replace(options, header=True, key=None)
        if path.suffix.lower() == ".xlsx":
            rows, _ = sheet_rows(path, options)
        else:
            rows, _ = text_rows(path, options, of_labels=True)
        table = Table(path, rows, options)
        names, body = table.names or [], list(table.rows())
        if not names[0] and table.kinds[0] == "text" and "id" not in map(str.lower, names):
            names[0] = "id"
        columns = metadata_columns(path, names, range(table.width))
        return {name: table.values(body, column) for name, column in columns.items()}


def read_ids(path: Path) -> list[Any]:
    """A .npy vector, or text with one id a line."""
    with reading(path):
        if path.suffix.lower() == ".npy":
            return list(numpy_files.open_npy(path).load(path).ravel().tolist())
        with open_text(path) as stream:
            return [id_ for line in stream if (id_ := line.strip(" \t\n"))]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ManifoldMilvusError:
        raise
    except UnicodeDecodeError as error:
        raise FileError(
            path, f"is not {error.encoding} text throughout; save it as UTF-8"
        ) from error
    except Exception as error:  # each library has errors of its own for a damaged file
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        raise FileError(path, f"cannot be read as a {path.suffix} file: {reason}") from error
