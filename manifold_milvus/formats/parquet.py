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
from manifold_milvus.formats.chunks import Chunk, Refusal, as_file_ids, records
from manifold_milvus.formats.columns import Roles
from manifold_milvus.formats.limits import rows_per_chunk
from manifold_milvus.formats.options import WantedPoints
from manifold_milvus.formats.table import Kind

SPEC_KEY = b"manifold_milvus_spec"
_INDEX = "__index_level_0__"  # a data frame's unnamed index
_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType


def parquet_spec(path: Path) -> Any:
    return json.loads((pq.read_schema(path).metadata or {}).get(SPEC_KEY, "null"))


def range_index(path: Path) -> dict[str, range]:
    """A named index of evenly spaced numbers, of which pandas stores just the ends."""
    schema, count = pq.read_schema(path), pq.read_metadata(path).num_rows
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] not in (None, *schema.names):
            values = range(index["start"], index["stop"], index["step"])
            if len(values) == count:  # other tools keep the note when they take rows out
                return {str(index["name"]): values}
    return {}


def read_parquet(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    schema = pq.read_schema(path)
    names, is_export = schema.names, SPEC_KEY in (schema.metadata or {})
    kinds = ["text" if field.name == _INDEX else _kind(field.type) for field in schema]
    index = range_index(path)
    names += list(index)
    kinds += ["text" for _ in index]
    has_row_names = _INDEX in names and _kind(schema.field(_INDEX).type) == "text"
    roles = Roles(names, kinds, wanted, names.index(_INDEX) if has_row_names else None)
    others = [names[column] for column in roles.others]

    def chunk_of(batch: pa.RecordBatch, start: int) -> Chunk:
        for name, own in index.items():
            batch = batch.append_column(name, pa.array(own[start : start + len(batch)]))
        if roles.packed:
            values = _nested(batch[roles.coordinates[0]], start)
        else:
            numbers = [batch[c].cast(pa.float64()).to_numpy(False) for c in roles.coordinates]
            values = np.column_stack(numbers)
        ids = None if roles.id is None else as_file_ids(plain_values(batch[roles.id]))
        columns = {name: plain_values(batch[name]) for name in others if name != _INDEX}
        if not is_export:
            left_out = ["the index"] if _INDEX in others else []
            return roles.chunk(values, ids=ids, metadata=records(columns), left_out=left_out)
        if wanted.shape and values.shape[1] == 2 * np.prod(wanted.shape):
            values = values.view(complex)
        metadata = list(map(json.loads, columns["metadata"]))
        return roles.chunk(values, ids=ids, metadata=metadata, partitions=columns["partition"])

    options = {"pre_buffer": False, "buffer_size": 2**20, "page_checksum_verification": True}
    with pq.ParquetFile(path, **options) as file:
        first, start = next(file.iter_batches(1), None), 0
        step = 1 if first is None else rows_per_chunk(chunk_of(first, 0).points.shape[1:])
        for batch in file.iter_batches(step):
            yield chunk_of(batch, start)
            start += len(batch)


def plain_values(column: pa.Array) -> list[Any]:
    """Dates and decimals as text, which is how JSON holds them."""
    is_special = pa.types.is_temporal(column.type) or pa.types.is_decimal(column.type)
    return list((column.cast(pa.string()) if is_special else column).to_pylist())


def _nested(column: pa.Array, start: int) -> Array:
    shape = [len(column)]
    while isinstance(column.type, _LISTS):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        if (odd := lengths != lengths[0]).any() or not lengths[0]:
            row = start + int(odd.argmax()) * shape[0] // len(lengths)
            raise Refusal(f"row {row} is empty, or differs in length from row {start}")
        shape.append(int(lengths[0]))
        column = column.flatten()
    return np.asarray(column.to_numpy(zero_copy_only=False).reshape(shape))


def _kind(kind: pa.DataType) -> Kind:
    if isinstance(kind, _LISTS):
        return "text" if _kind(kind.value_type) == "text" else "vector"
    if pa.types.is_floating(kind):
        return "real"
    return "whole" if pa.types.is_integer(kind) else "text"
