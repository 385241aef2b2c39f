"""The spec's text in a property of its collection or, if it is too long, in a hidden one."""

import zlib
from binascii import a2b_base64, b2a_base64

import numpy as np

from manifold_milvus.arrays import spans
from manifold_milvus.engine import Engine, Scope
from manifold_milvus.schema import Description, Field, IndexInfo, objects
from manifold_milvus.store.codec import LONGEST_TEXT
from manifold_milvus.store.names import OWNER_PROPERTY, spec_name
from manifold_milvus.store.spec import checksum

SPEC_PROPERTY = "manifold_milvus.spec"

_LONGEST_PROPERTY = 2**17
_ELSEWHERE = "collection"
_PARTS_A_REQUEST = 128
_FIELDS = (
    Field(name="id", type="INT64", primary=True),
    Field.of("text", "VARCHAR", max_length=LONGEST_TEXT),
    Field.of("vector", "FLOAT_VECTOR", dim=2),  # Milvus has no collection without one
)


def as_property(text: str) -> str:
    packed = b2a_base64(zlib.compress(text.encode()), newline=False).decode()
    return packed if len(packed) <= _LONGEST_PROPERTY else _ELSEWHERE


def store_if_long(engine: Engine, text: str, owner: str) -> None:
    if as_property(text) != _ELSEWHERE:
        return
    name = spec_name(checksum(text))
    table = Description(name, _FIELDS, properties={OWNER_PROPERTY: owner})
    engine.create(table)
    engine.create_index(name, IndexInfo(field="vector", type="FLAT", metric="L2"))
    pieces = objects([text[part] for part in spans(len(text), LONGEST_TEXT)])
    for part in spans(len(pieces), _PARTS_A_REQUEST):
        numbers = np.arange(part.start, part.stop)
        vectors = np.zeros((len(numbers), 2), np.float32)
        engine.put(table, {"id": numbers, "text": pieces[part], "vector": vectors})
    engine.load(name)


def read(engine: Engine, collection: Description, wanted: str) -> str | None:
    """The text whose checksum is ``wanted``, if it is there."""
    value, text = collection.properties.get(SPEC_PROPERTY, ""), ""
    if value != _ELSEWHERE:
        try:
            text = zlib.decompress(a2b_base64(value)).decode()
        except (ValueError, zlib.error):
            return None
    elif (table := engine.describe(spec_name(wanted))) and engine.indexes(table.name):
        text = "".join(engine.load_and_scan(Scope(table), ["text"])["text"])
    return text if checksum(text) == wanted else None
