"""A collection as one file, from which ``import`` rebuilds it bit for bit."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from manifold_milvus.arrays import positions
from manifold_milvus.client import ManifoldClient
from manifold_milvus.errors import StaleError
from manifold_milvus.formats.chunks import Chunk, FileError
from manifold_milvus.formats.exports import write_npz, write_parquet
from manifold_milvus.formats.files import StrPath
from manifold_milvus.reports import ExportReport
from manifold_milvus.schema import DEFAULT_PARTITION
from manifold_milvus.search.ids import ID
from manifold_milvus.store.collection import WHOLE_ROWS, Collection
from manifold_milvus.store.layout import PARTITION
from manifold_milvus.store.names import DESCRIPTOR_PROPERTY, LABELS_PROPERTY

_WRITERS = {".npz": write_npz, ".parquet": write_parquet}


def export_collection(
    client: ManifoldClient, name: str, path: StrPath, *, overwrite: bool = False
) -> ExportReport:
    """Write points, ids, metadata, partitions, the schema and the spec to .npz or .parquet.

    The file appears only when it is complete. It holds every row that was acknowledged before the
    call and not deleted during it. A spectral build is left out; build it again. A file that
    exists is replaced only with ``overwrite``.
    """
    target = Path(path)
    if (write := _WRITERS.get(target.suffix.lower())) is None:
        raise FileError(target, f"must end in {' or '.join(_WRITERS)}")
    if not target.parent.is_dir():
        raise FileError(target, "is in a folder that does not exist")
    if target.exists() and not overwrite:
        raise FileError(target, "exists already; pass --overwrite to replace it")

    def export(collection: Collection) -> int:
        collection.require_own()
        collection.require_no_strays()
        partitions = [name for name in collection.partitions if name != DEFAULT_PARTITION]
        spec = {
            "spec": json.loads(collection.spec.text()),
            "schema": collection.blueprint.model_dump(mode="json"),
            "partitions": partitions,
            "descriptor": collection.properties.get(DESCRIPTOR_PROPERTY),
            "labels": json.loads(collection.properties.get(LABELS_PROPERTY, "null")),
        }
        try:
            with TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as folder:
                draft, id_type = Path(folder, target.name), collection.spec.id_type
                count = write(draft, _chunks(collection), spec, collection.manifold, id_type)
                with draft.open("rb+") as stream:
                    os.fsync(stream.fileno())
                draft.replace(target)
        except OSError as error:
            raise FileError(target, f"cannot be written: {error.strerror or error}") from error
        return count

    count = client.catalog.run(name, export, consistency_level="Strong")
    return {"collection": name, "file": str(target), "count": count}


def _chunks(collection: Collection) -> Iterator[Chunk]:
    ids = collection.ids()
    written = [ids[:0]]
    for rows in collection.pages(WHOLE_ROWS, extra=[PARTITION], ids=ids, task="exporting"):
        batch = collection.layout.batch(rows)
        yield Chunk(batch.points, rows[ID].tolist(), batch.metadata, rows[PARTITION].tolist())
        written.append(rows[ID])
    # A row may be missing only because it has been deleted meanwhile.
    if missing := collection.count_among(ids[positions(np.concatenate(written), ids) < 0]):
        raise StaleError(
            f"Milvus holds {missing} rows that it left out of the export, so no file was written; "
            "try again, and if this stays, run `manifold-milvus check`"
        )
