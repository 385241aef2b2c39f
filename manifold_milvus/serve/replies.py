"""What callers get back, as JSON that every language reads rightly."""

from typing import Any

import numpy as np
from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_json

from manifold_milvus import deadlines
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.serve.limits import BYTES_A_NUMBER, MOST_REPLY_BYTES

# JavaScript rounds larger integers.
_LARGEST_SAFE_INTEGER = 2**53 - 1
# pydantic writes nothing deeper.
_DEEPEST_NESTING = 250


class Hit(BaseModel):
    id: int | str = Field(description="An integer of 2⁵³ or more in size is text.")
    distance: float | None = None
    score: float | None = None
    entity: dict[str, Any]


class Results(BaseModel):
    results: list[list[Hit]]
    certified: list[bool]


class Row(BaseModel):
    """The point and the metadata that were asked for stand beside the id."""

    model_config = ConfigDict(extra="allow")

    id: int | str


class Rows(BaseModel):
    rows: list[Row]


class Collections(BaseModel):
    collections: list[str]


class Status(BaseModel):
    status: str


class Problem(BaseModel):
    detail: str = Field(description="What is wrong, and what to do.")


def reply(value: Any, status: int = 200) -> Response:
    text = to_json(_Portable().of(value), inf_nan_mode="null", bytes_mode="base64")
    return Response(text, status, media_type="application/json")


class _Portable:
    """Turns one reply into JSON's types, and refuses it once it is too large."""

    def __init__(self) -> None:
        self._bytes = 0

    def of(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, dict):
            return self._of_dict(value, depth) if value else value
        if isinstance(value, float):
            return value
        if isinstance(value, int):
            return str(value) if abs(value) > _LARGEST_SAFE_INTEGER else value
        if isinstance(value, str):
            self._spend(len(value))
        elif isinstance(value, list | tuple):
            self._enter(depth, BYTES_A_NUMBER * len(value))
            return [self.of(item, depth + 1) for item in value]
        elif isinstance(value, np.ndarray | np.generic):
            return self._of_array(np.asarray(value), depth)
        return value

    def _of_dict(self, entries: dict[str, Any], depth: int) -> dict[str, Any]:
        self._enter(depth, BYTES_A_NUMBER * len(entries) + sum(map(len, entries)))
        portable = dict(entries)
        for key, value in entries.items():
            if type(value) is not float:
                portable[key] = self.of(value, depth + 1)
        return portable

    def _of_array(self, array: np.ndarray[Any, Any], depth: int) -> Any:
        if np.iscomplexobj(array):
            array = np.stack([array.real, array.imag], -1)
        if array.dtype.kind != "f":
            return self.of(array.tolist(), depth)
        self._spend(BYTES_A_NUMBER * array.size)
        return array.tolist()

    def _enter(self, depth: int, size: int) -> None:
        deadlines.check()
        if depth > _DEEPEST_NESTING:
            raise InvalidInputError("a row's metadata nests too deeply; name other output_fields")
        self._spend(size)

    def _spend(self, size: int) -> None:
        self._bytes += size
        if self._bytes > MOST_REPLY_BYTES:
            raise InvalidInputError(
                f"a reply may have about {MOST_REPLY_BYTES // 2**20} MB; ask for fewer rows or "
                "output_fields"
            )
