"""Arrays that never change, kept on disk so that processes share them and load them once."""

import logging
import os
import shutil
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
from platformdirs import user_cache_path

from manifold_milvus.arrays import Array, FrozenModel
from manifold_milvus.store.names import spectral_prefix

logger = logging.getLogger(__name__)

_UNUSED_SECONDS = 14 * 86_400
# Fills an array, of the shape and type that it was promised.
Fill = Callable[[Array], None]


class ArrayInfo(FrozenModel):
    shape: tuple[int, ...]
    dtype: str
    crc32: int

    @property
    def bytes(self) -> int:
        return prod(self.shape) * np.dtype(self.dtype).itemsize


def crc32(array: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


class DiskCache:
    """A folder for each build, in a folder that only its user can read."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        given = folder or os.environ.get("MANIFOLD_MILVUS_CACHE")
        self._root = Path(given).expanduser() if given else user_cache_path("manifold-milvus")

    def array(self, build: str, name: str, info: ArrayInfo, fill: Fill) -> Array:
        """Mapped from its file, which is made anew if it is missing or damaged.

        Without a disk, it is held in memory.
        """
        path = self._root / build / f"{name}.npy"
        if 0 not in info.shape:
            with suppress(OSError, ValueError):
                return self._mapped(path, info)
            try:
                self._write(path, info, fill)
                return self._mapped(path, info)
            except (OSError, ValueError) as error:
                logger.warning("%s is held in memory, as it cannot be cached: %s", name, error)
        fill(array := np.empty(info.shape, info.dtype))
        return array

    def discard(self, prefix: str | tuple[str, ...], keep: str = "") -> None:
        """Remove the builds whose names start so, and any that nobody has opened for two weeks."""
        for folder in self._root.glob(spectral_prefix("*")):
            with suppress(FileNotFoundError):
                is_unused = time.time() - folder.stat().st_mtime > _UNUSED_SECONDS
                if folder.name != keep and (folder.name.startswith(prefix) or is_unused):
                    shutil.rmtree(folder, ignore_errors=True)  # Windows keeps what is mapped

    def _mapped(self, path: Path, info: ArrayInfo) -> Array:
        # The header is not read, since it might be damaged too. The array ends the file.
        # Arrow's map outlives its file descriptor, where NumPy's would hold one for each array.
        with pa.memory_map(str(path)) as file:
            data = np.frombuffer(file.read_buffer(), np.uint8)
        array = data[-info.bytes :].view(info.dtype).reshape(info.shape)
        if crc32(array) != info.crc32:
            raise ValueError(f"{path} is damaged")
        with suppress(OSError):
            os.utime(path.parent)
        return array

    def _write(self, path: Path, info: ArrayInfo, fill: Fill) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        if shutil.disk_usage(path.parent).free < 1.1 * info.bytes:
            raise OSError("the disk is too full")  # a mapped write would end the process
        with TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            fill(array := np.lib.format.open_memmap(draft, "w+", info.dtype, info.shape))
            array.flush()
            del array
            draft.replace(path)
