"""A collection as one file, from which ``import`` rebuilds it bit for bit."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from manifold_milvus.admin.inputs import DESCRIPTOR_PROPERTY
from manifold_milvus.client import ManifoldClient
from manifold_milvus.formats.exports import write_npz, write_parquet
from manifold_milvus.formats.files import StrPath
from manifold_milvus.formats.source import Chunk, FileError
from manifold_milvus.progress import progress
from manifold_milvus.records.projection import Projection
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.layout import DEFAULT_PARTITION, PARTITION

_WRITERS = {".npz": write_npz, ".parquet": write_parquet}


def export_collection(
    client: ManifoldClient, name: str, path: StrPath, *, overwrite: bool = False
) -> dict[str, Any]:
    """Write points, ids, metadata, partitions and the spec to .npz or .parquet.

    The file appears only when it is complete. It holds every row that was acknowledged before the
    call and not deleted during it. Spectral embeddings are left out; build them again.
    """
    target = Path(path)
    if (write := _WRITERS.get(target.suffix.lower())) is None:
        raise FileError(target, f"must end in {' or '.join(_WRITERS)}")
    if not target.parent.is_dir():
        raise FileError(target, "is in a folder that does not exist")
    if target.exists() and not overwrite:
        raise FileError(target, "exists already; pass --overwrite to replace it")

    def export(collection: Collection) -> int:
        partitions = [name for name in collection.partitions() if name != DEFAULT_PARTITION]
        spec = {
            "spec": json.loads(collection.spec.text()),
            "partitions": partitions,
            "descriptor": collection.properties.get(DESCRIPTOR_PROPERTY),
        }
        with TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as folder:
            draft = Path(folder, target.name)
            count = write(
                draft, _chunks(collection), spec, collection.manifold, collection.spec.id_type
            )
            with draft.open("rb+") as stream:
                os.fsync(stream.fileno())
            draft.replace(target)
        return count

    count = client.catalog.run(name, export, consistency_level="Strong")
    return {"collection": name, "file": str(target), "count": count}


def _chunks(collection: Collection) -> Iterator[Chunk]:
    with progress("exporting", collection.count()) as advance:
        for rows in collection.pages(Projection(point=True, keys=None)):
            batch = collection.batch(rows)
            yield Chunk(
                batch.points, batch.ids.tolist(), batch.metadata, [row[PARTITION] for row in rows]
            )
            advance(len(rows))
