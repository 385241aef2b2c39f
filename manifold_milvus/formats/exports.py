"""Writing exports a chunk at a time. See docs/format.md."""

import json
import zipfile
from collections.abc import Iterable, Iterator
from operator import methodcaller
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from manifold_milvus.arrays import spans
from manifold_milvus.formats.chunks import Chunk
from manifold_milvus.formats.limits import CHUNK_ROWS
from manifold_milvus.formats.numpy_files import ROWS, SPEC
from manifold_milvus.formats.parquet import SPEC_KEY
from manifold_milvus.manifolds import Manifold
from manifold_milvus.search.ids import IdType

# Dates are written as ISO 8601 text, which a declared field reads back.
_json = json.JSONEncoder(ensure_ascii=False, default=methodcaller("isoformat")).encode
_ascii_json = json.JSONEncoder(default=methodcaller("isoformat")).encode


def write_npz(
    path: Path, chunks: Iterable[Chunk], spec: dict[str, Any], manifold: Manifold, id_type: IdType
) -> int:
    """An array's header holds its length, so data waits in temporary files until that is known."""
    ids: list[Any] = []
    with TemporaryFile(dir=path.parent) as points, TemporaryFile(dir=path.parent) as rows:
        for chunk in chunks:
            points.write(chunk.points.tobytes())
            ids += chunk.ids or ()
            pairs = zip(chunk.partitions or (), chunk.metadata or (), strict=True)
            rows.write("".join(f"{_ascii_json(pair)}\n" for pair in pairs).encode())

        id_dtype = np.dtype("<i8" if id_type == "int" else f"<U{max([1, *map(len, ids)])}")
        id_parts = (np.array(ids[part], id_dtype).tobytes() for part in spans(len(ids), CHUNK_ROWS))
        text, shape = json.dumps(spec).encode(), (len(ids), *manifold.point_shape)
        with zipfile.ZipFile(path, "w") as archive:
            for name, dtype, own_shape, parts in (
                ("ids", id_dtype.str, shape[:1], id_parts),
                (SPEC, "|u1", (len(text),), [text]),
                ("points", np.dtype(manifold.dtype).str, shape, _read_back(points)),
                (ROWS, "|u1", (rows.tell(),), _read_back(rows)),
            ):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    header = {"descr": dtype, "fortran_order": False, "shape": own_shape}
                    np.lib.format.write_array_header_1_0(member, header)
                    member.writelines(parts)
    return len(ids)


def _read_back(spool: IO[bytes]) -> Iterator[bytes]:
    spool.seek(0)
    yield from iter(lambda: spool.read(2**20), b"")


def write_parquet(
    path: Path, chunks: Iterable[Chunk], spec: dict[str, Any], manifold: Manifold, id_type: IdType
) -> int:
    width = np.zeros(manifold.point_shape, manifold.dtype).view(float).size
    fields = {
        "id": pa.int64() if id_type == "int" else pa.string(),
        "point": pa.list_(pa.float64(), width),
        "metadata": pa.string(),
        "partition": pa.string(),
    }
    schema, count = pa.schema(fields, {SPEC_KEY: json.dumps(spec)}), 0
    with pq.ParquetWriter(path, schema, write_page_checksum=True) as writer:
        for chunk in chunks:
            points = pa.FixedSizeListArray.from_arrays(chunk.points.ravel().view(float), width)
            metadata = [_json(row) for row in chunk.metadata or ()]
            writer.write(pa.table([chunk.ids, points, metadata, chunk.partitions], schema=schema))
            count += len(chunk.points)
    return count
