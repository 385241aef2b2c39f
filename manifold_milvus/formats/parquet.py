"""Parquet, streamed: points as a column of lists, or spread over numeric columns."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from manifold_milvus.arrays import Array
from manifold_milvus.formats import variables
from manifold_milvus.formats.columns import Roles
from manifold_milvus.formats.source import (
    Chunk,
    FileError,
    ReadOptions,
    Source,
    as_file_ids,
    checked_chunk_rows,
    records,
)

SPEC_KEY = b"manifold_milvus_spec"
_INDEX = "__index_level_0__"  # a data frame's unnamed index


def parquet_spec(path: Path) -> dict[str, Any] | None:
    text = (pq.read_schema(path).metadata or {}).get(SPEC_KEY)
    return dict(json.loads(text)) if text else None


def read_parquet(path: Path, options: ReadOptions) -> Source:
    schema = pq.read_schema(path)
    names = [name for name in schema.names if not name.startswith("__index_level_")]
    lists = [name for name in names if _is_list(schema.field(name).type)]
    is_export = SPEC_KEY in (schema.metadata or {})
    if lists and not options.columns:
        coordinates = [variables.points_name(path, dict.fromkeys(lists, ()), lists, options)]
        id_name, shape = variables.id_name(path, names, options), None
    else:
        numeric = [c for c, name in enumerate(names) if _is_number(schema.field(name).type)]
        fractional = [c for c in numeric if pa.types.is_floating(schema.field(names[c]).type)]
        roles = Roles.assign(path, names, numeric, fractional, options)
        coordinates, shape = [names[column] for column in roles.coordinates], roles.shape
        id_name = None if roles.id is None else names[roles.id]
    if id_name is None and _INDEX in schema.names and not _is_number(schema.field(_INDEX).type):
        id_name = _INDEX
    others = [name for name in names if name not in (*coordinates, id_name)]

    def points_of(batch: pa.RecordBatch, start: int) -> Array:
        if shape is not None:
            columns = [
                batch[name].cast(pa.float64()).to_numpy(zero_copy_only=False)
                for name in coordinates
            ]
            return np.column_stack(columns).reshape(-1, *shape)
        values = _nested(path, batch[coordinates[0]], start)
        if is_export and options.shape and values.shape[1] == 2 * np.prod(options.shape):
            values = values.view(complex)
        flattened = options.unflattened(values.shape[1]) if values.ndim == 2 else None
        if not (flattened or options.fits(values.shape[1:])):
            raise variables.wrong_shape(path, values.shape, options)
        return values.reshape(-1, *flattened) if flattened else values

    def chunks() -> Iterator[Chunk]:
        with pq.ParquetFile(
            path, pre_buffer=False, buffer_size=2**20, page_checksum_verification=True
        ) as file:
            first = next(file.iter_batches(1, columns=coordinates), None)
            step = 1 if first is None else checked_chunk_rows(path, points_of(first, 0).shape[1:])
            start = 0
            for batch in file.iter_batches(step):
                points = points_of(batch, start)
                ids = as_file_ids(plain_values(batch[id_name])) if id_name else None
                columns = {name: plain_values(batch[name]) for name in others}
                if is_export:
                    metadata = list(map(json.loads, columns["metadata"]))
                    yield Chunk(points, ids, metadata, columns["partition"])
                else:
                    yield Chunk(points, ids, records(columns, len(points)))
                start += len(points)

    return Source(str(path), chunks, path)


def plain_values(column: pa.Array) -> list[Any]:
    """Dates and decimals as text, which is how JSON holds them."""
    is_special = pa.types.is_temporal(column.type) or pa.types.is_decimal(column.type)
    return list((column.cast(pa.string()) if is_special else column).to_pylist())


def _nested(path: Path, column: pa.Array, start: int) -> Array:
    shape = [len(column)]
    while _is_list(column.type):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        if (odd := lengths != lengths[0]).any() or not lengths[0]:
            row = start + int(odd.argmax()) * shape[0] // len(lengths)
            raise FileError(path, f"row {row} is empty, or differs in length from row {start}")
        shape.append(int(lengths[0]))
        column = column.flatten()
    return np.asarray(column.to_numpy(zero_copy_only=False).reshape(shape))


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind))
