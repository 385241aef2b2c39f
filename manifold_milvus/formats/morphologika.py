"""Morphologika's files of landmarks, in sections under headings."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from manifold_milvus.formats.chunks import Chunk, FileError
from manifold_milvus.formats.landmarks import Line, parse_shape, read_lines
from manifold_milvus.formats.options import WantedPoints


def read_morphologika(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    sections = _sections(path)
    texts = {name: [text for _, text in lines] for name, lines in sections.items()}
    sizes = ["".join(texts.pop(name, [])) for name in ("individuals", "landmarks", "dimensions")]
    if not all(re.fullmatch("[1-9][0-9]{0,8}", size) for size in sizes):
        raise FileError(
            path, "needs a count under each of [individuals], [landmarks], [dimensions]"
        )
    count, n_landmarks, n_dims = shape = tuple(map(int, sizes))
    numbers = np.array(parse_shape(path, sections.get("rawpoints", [])))
    if numbers.shape != (count * n_landmarks, n_dims):
        raise FileError(path, f"promises {shape} coordinates, and [rawpoints] has {numbers.shape}")

    names, keys = texts.pop("names", None), " ".join(texts.pop("labels", [])).split()
    values = [text.split() if len(keys) > 1 else [text] for text in texts.pop("labelvalues", [])]
    has_all_values = len(values) == count and all(len(row) == len(keys) for row in values)
    if (names and len(names) != count) or (values and not has_all_values):
        raise FileError(path, f"needs a line for each of {count} under [names] and [labelvalues]")
    yield Chunk(
        numbers.reshape(shape),
        names or None,
        [dict(zip(keys, row, strict=True)) for row in values] or None,
        points_from="[rawpoints]",
        ids_from="[names]",
        left_out=[f"[{name}]" for name in texts if name != "rawpoints"],
    )


def _sections(path: Path) -> dict[str, list[Line]]:
    """The lines under each [heading], without comments."""
    sections: dict[str, list[Line]] = {}
    current: list[Line] = []
    for number, line in read_lines(path):
        if heading := re.fullmatch(r"\[(\w+)\]\s*(.*)", line):
            current = sections[heading[1].lower()] = []
            if heading[2]:
                current.append((number, heading[2]))
        elif not line.startswith("'"):
            current.append((number, line))
    return sections
