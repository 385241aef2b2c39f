"""Paths to sources, by suffix."""

import csv
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from scipy.io.matlab import MatReadError

from manifold_milvus.errors import InvalidInputError, ManifoldMilvusError
from manifold_milvus.formats.columns import metadata_columns
from manifold_milvus.formats.delimited import read_table
from manifold_milvus.formats.landmarks import read_pts, read_tps
from manifold_milvus.formats.matlab import read_mat
from manifold_milvus.formats.numpy_files import npz_spec, open_npy, read_npy, read_npz
from manifold_milvus.formats.parquet import parquet_spec, plain_values, read_parquet
from manifold_milvus.formats.source import Chunk, FileError, ReadOptions, Source
from manifold_milvus.formats.text_table import TextTable

StrPath = str | PathLike[str]

READERS: dict[str, Callable[[Path, ReadOptions], Source]] = {
    ".npy": read_npy,
    ".npz": read_npz,
    ".mat": read_mat,
    ".parquet": read_parquet,
    ".pts": read_pts,
    ".tps": read_tps,
    ".csv": read_table,
    ".tsv": read_table,
    ".txt": read_table,
}
# What the libraries raise on a damaged file.
_DAMAGE = (
    ValueError,
    TypeError,
    LookupError,
    EOFError,
    OSError,
    MemoryError,
    NotImplementedError,
    csv.Error,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
    MatReadError,
    pa.ArrowException,
)


def find_files(
    paths: Sequence[StrPath], left_out: list[str] | None = None
) -> list[tuple[Path, str]]:
    """Each file, with the id of its point if it holds just one: its path within the folder.

    A folder's other files, hidden ones aside, are listed in ``left_out``.
    """
    found = []
    for path in map(Path, paths):
        if not path.exists():
            raise FileError(path, "does not exist")
        if not path.is_dir():
            if path.suffix.lower() not in READERS:
                raise FileError(path, f"has no known suffix; use one of {' '.join(READERS)}")
            found.append((path, path.stem))
            continue
        visible = [
            file
            for file in sorted(path.rglob("*"))
            if file.is_file() and not any(p.startswith(".") for p in file.relative_to(path).parts)
        ]
        inside = [file for file in visible if file.suffix.lower() in READERS]
        if not inside:
            raise FileError(path, f"holds no file that ends in one of {' '.join(READERS)}")
        # Beside other files, .txt files are usually notes.
        inside = [file for file in inside if file.suffix.lower() != ".txt"] or inside
        found += [(file, file.relative_to(path).with_suffix("").as_posix()) for file in inside]
        if left_out is not None:
            left_out += map(str, sorted(set(visible) - set(inside)))
    if not found:
        raise InvalidInputError("no file was given")
    return found


def open_file(path: Path, own_id: str, options: ReadOptions) -> Source:
    """A source that holds no data between reads, so that a folder of any size can be opened."""

    def chunks() -> Iterator[Chunk]:
        with reading(path):
            source = READERS[path.suffix.lower()](path, options)
            for chunk in source.chunks():
                if chunk.points.dtype.kind not in "biufc":
                    raise FileError(path, f"holds {chunk.points.dtype} values, not numbers")
                yield replace(chunk, own_id=own_id) if source.single else chunk

    return Source(str(path), chunks, path)


def exported_spec(path: Path) -> dict[str, Any] | None:
    """What an export says about the collection that it came from."""
    read = {".npz": npz_spec, ".parquet": parquet_spec}.get(path.suffix.lower())
    with reading(path):
        return read(path) if read else None


def read_columns(path: Path, options: ReadOptions) -> dict[str, list[Any]]:
    """A table of metadata with a header, by column."""
    with reading(path):
        if path.suffix.lower() == ".parquet":
            table = pq.read_table(path)
            return {name: plain_values(table[name]) for name in table.column_names}
        text = TextTable(path, replace(options, header=True), of_labels=True)
        columns = metadata_columns(path, text.names or (), range(text.width))
        values: dict[str, list[Any]] = {name: [] for name in columns}
        for block in text.blocks():
            for name, column in columns.items():
                values[name] += text.values(block, column)
        return values


def read_ids(path: Path) -> list[Any]:
    """A .npy vector, or text with one id a line."""
    with reading(path):
        if path.suffix.lower() == ".npy":
            return list(open_npy(path).load().ravel().tolist())
        return [line.strip() for line in path.read_text("utf-8-sig").split("\n") if line.strip()]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ManifoldMilvusError:
        raise
    except UnicodeDecodeError as error:
        raise FileError(
            path, f"is not UTF-8 text (byte {error.start}); save it as UTF-8"
        ) from error
    except _DAMAGE as error:
        reason = " ".join(str(error).split())[:200] or type(error).__name__
        raise FileError(path, f"cannot be read as a {path.suffix} file: {reason}") from error
