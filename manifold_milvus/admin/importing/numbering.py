"""Ids for the rows of files that have none, so that no file is stored twice.

Two properties hold each file's ranges of ids. One is named for its checksum, and lets an
interrupted import run again. The other is named for its path, and finds the file once it changes.
"""

import hashlib
import random
import time
from collections.abc import Mapping, Sequence
from operator import methodcaller
from pathlib import Path

import numpy as np

from manifold_milvus.arrays import Array, Id
from manifold_milvus.errors import DuplicateIdError
from manifold_milvus.search.ids import LOWEST_GENERATED_ID, converted, is_whole
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.writer import Writer, taken

_PROPERTY = "manifold_milvus.import."


def next_free(ids: Sequence[Id]) -> int:
    """The number after the largest of these ids, leaving generated ones aside."""
    numbers = (int(id_) for id_ in ids if is_whole(id_))
    return 1 + max((n for n in numbers if 0 <= n < LOWEST_GENERATED_ID), default=-1)


def counted_ranges(properties: Mapping[str, str]) -> list[range]:
    texts = (text for key, text in properties.items() if key.startswith(_PROPERTY))
    return [own for text in texts for own in _ranges(text)]


class Numbering:
    """``counts`` are the rows of each file, and ``part`` says which part of a file is read."""

    def __init__(self, counts: Mapping[str, int], part: str, lowest: int, append: bool) -> None:
        self._counts, self._lowest, self._append = counts, lowest, append
        self._keys = {path: _keys(Path(path), part) for path in counts}
        firsts: dict[str, str] = {}
        for path, (by_checksum, _) in self._keys.items():
            if (first := firsts.setdefault(by_checksum, path)) != path:
                raise DuplicateIdError(f"{path} is a copy of {first}; leave one out")

    def planned(self, collection: Collection | None) -> dict[str, Array]:
        """The ids that each file's rows would get. Nothing is written."""
        held = self._held(collection) if collection else {}
        ids = self._ids({**held, **self._claims(held)})
        for path, numbers in ids.items():
            is_new = not held.get(self._keys[path][0])
            if collection and is_new and len(surplus := numbers[self._counts[path] :]):
                _refuse_lost_rows(collection, path, surplus)
        return ids

    def reserved(self, collection: Collection) -> dict[str, Array]:
        """The ids, once the collection has recorded them."""
        held = self._held(collection)
        while claims := self._claims(held):
            Writer(collection).change(methodcaller("set_properties", claims))
            latest = _own_properties(collection)
            others = {key: text for key, text in latest.items() if key not in claims}
            new = set(counted_ranges(claims)) - set(counted_ranges(held))
            rivals = counted_ranges(others)
            if not any(a.start < b.stop and b.start < a.stop for a in new for b in rivals):
                return self._ids(latest)
            time.sleep(random.random())  # another import claimed the same numbers just now
            held |= others
        return self._ids(held)

    def _held(self, collection: Collection) -> dict[str, str]:
        properties = _own_properties(collection)
        if not all(properties.get(by_checksum) for by_checksum, _ in self._keys.values()):
            self._lowest = max(self._lowest, next_free(collection.strongly().ids().tolist()))
        return properties

    def _claims(self, held: Mapping[str, str]) -> dict[str, str]:
        """The properties to set. A changed file keeps its ids, and gets more if it has grown."""
        start = max([self._lowest, *(own.stop for own in counted_ranges(held))])
        claims: dict[str, str] = {}
        for path, (by_checksum, by_path) in self._keys.items():
            if held.get(by_checksum):
                continue
            text = "" if self._append else held.get(by_path, "")
            if text:  # the ids pass from its earlier version to this one
                claims |= {key: "" for key in held if held[key] == text}
            if (lacking := self._counts[path] - sum(map(len, _ranges(text)))) > 0:
                text, start = f"{text} {start}:{start + lacking}".strip(), start + lacking
            claims[by_checksum] = claims[by_path] = text
        return claims

    def _ids(self, held: Mapping[str, str]) -> dict[str, Array]:
        return {
            path: np.concatenate([np.arange(r.start, r.stop) for r in _ranges(held[by_checksum])])
            for path, (by_checksum, _) in self._keys.items()
        }


def _own_properties(collection: Collection) -> dict[str, str]:
    properties = collection.reopened().properties
    return {key: text for key, text in properties.items() if key.startswith(_PROPERTY)}


def _refuse_lost_rows(collection: Collection, path: str, surplus: Array) -> None:
    ids = collection.as_ids(converted(surplus.tolist(), collection.spec.id_type))
    if len(left := taken(collection, ids)):
        raise DuplicateIdError(
            f"{path} has fewer rows than when it was imported; delete the {len(left)} ids from "
            f"{left[0]} to {left[-1]}, or to keep its earlier rows too, pass `--append`"
        )


def _ranges(text: str) -> list[range]:
    return [range(*map(int, ends.split(":"))) for ends in text.split()]


def _keys(path: Path, part: str) -> tuple[str, str]:
    with path.open("rb") as stream:
        by_checksum = hashlib.file_digest(stream, lambda: hashlib.sha256(part.encode()))
    by_path = hashlib.sha256(part.encode() + bytes(path.resolve()))
    return _PROPERTY + by_checksum.hexdigest()[:16], _PROPERTY + by_path.hexdigest()[:16]
