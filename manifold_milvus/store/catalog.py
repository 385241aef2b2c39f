"""Creating, finding, opening and dropping collections."""

import hashlib
import logging
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from manifold_milvus.arrays import spans
from manifold_milvus.errors import (
    CollectionExistsError,
    CollectionNotFoundError,
    DamagedSpecError,
    InvalidInputError,
    PartialWriteError,
    SpecError,
    StoreError,
)
from manifold_milvus.records.ids import RESERVED_PREFIX
from manifold_milvus.search.certified import ShortlistHistory
from manifold_milvus.store import codec
from manifold_milvus.store.collection import SPECTRAL_PROPERTY, Collection
from manifold_milvus.store.connection import MESSAGE_BYTES, Connection, UnreachableError
from manifold_milvus.store.layout import SPEC_PARTITION, Fields, Layout, StaleError
from manifold_milvus.store.spec import Spec, checksum
from manifold_milvus.store.spectral import SpectralBuild
from manifold_milvus.store.table import Table

logger = logging.getLogger(__name__)
T = TypeVar("T")

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,254}")
RETIRED_PREFIX = f"{RESERVED_PREFIX}retired"
_SPEC_PART = codec.LONGEST_TEXT - 16
# A server takes longer than this to release, reindex and load a collection, so a search that
# trusts what it learnt this recently never certifies on an index that was replaced.
_TRUSTED_SECONDS = 0.5
_ATTEMPTS = 5


def check_name(name: str, what: str = "collection") -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or name.startswith(RESERVED_PREFIX):
        raise InvalidInputError(
            f"{name!r} cannot name a {what}: use up to 255 letters, digits and underscores, "
            f"starting with neither a digit nor {RESERVED_PREFIX!r}"
        )
    return name


def helper_prefix(role: str, name: str) -> str:
    """The start of the names of hidden collections that serve ``name``."""
    return f"{RESERVED_PREFIX}{role}_{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def retired_name(name: str) -> str:
    """Where a collection waits, still readable, while its rebuilt twin takes its name."""
    return helper_prefix("retired", name)


class Catalog:
    """Opens collections by name, and remembers their specs."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._opened: dict[str, tuple[Collection, float]] = {}

    def run(
        self,
        name: str,
        work: Callable[[Collection], T],
        timeout: float | None = None,
        consistency_level: str | None = None,
        *,
        recent: bool = False,
    ) -> T:
        """Do ``work``, and again if the collection was swapped, renamed or released meanwhile.

        ``recent`` saves three round trips by trusting a view that was checked a moment ago.
        """
        connection = self.connection.using(timeout, consistency_level)
        collection = self.open(name, connection, recent=recent)
        for _ in range(_ATTEMPTS - 1):
            try:
                collection.see_own_writes()
                return work(collection)
            except (UnreachableError, PartialWriteError):
                raise
            except (StoreError, InvalidInputError) as error:
                # The input may only be wrong for the collection that had this name a moment ago.
                seen, collection = collection, self.open(name, connection)
                changed = isinstance(error, StaleError) or _identity(collection) != _identity(seen)
                if not (changed or (isinstance(error, StoreError) and _load_released(collection))):
                    raise
                logger.debug("%r changed during a call, which is repeated: %s", name, error)
        return work(collection)

    def open(
        self, name: str, connection: Connection | None = None, *, recent: bool = False
    ) -> Collection:
        connection = connection or self.connection
        known, checked_at = self._opened.get(name, (None, 0.0))
        fresh = time.monotonic() - checked_at < _TRUSTED_SECONDS and not connection.is_lite
        if known and recent and fresh and known.name == name:
            return replace(known, connection=connection)
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._open(connection, name, known)
            except UnreachableError:
                raise
            except StoreError:
                time.sleep(0.05)  # a reindex may be between its renames
        return self._open(connection, name, known)

    def _open(self, connection: Connection, name: str, known: Collection | None) -> Collection:
        started = time.monotonic()
        location = locate(connection, name)
        description = connection.call("describe_collection", location)
        fields = require_fields(description, name)
        is_known = known is not None and known.layout.fields == fields
        if known and is_known:
            layout, shortlists = known.layout, known.shortlists
        else:
            layout = _read_layout(connection, location, fields, name)
            shortlists = ShortlistHistory()
        collection = Collection(
            connection,
            location,
            layout,
            description["properties"],
            index_type(connection, location, fields),
            has_partitions=description["num_partitions"] > 2,
            shortlists=shortlists,
        )
        if not is_known:
            _load_released(collection)
        self._opened[name] = collection, started
        return collection

    def create(self, connection: Connection, name: str, spec: Spec) -> Collection:
        """Build under a hidden name and then rename, so that no one meets half a collection."""
        require_free(connection, name)
        staging = f"{helper_prefix('new', name)}_{secrets.token_hex(4)}"
        try:
            create_physical(connection, staging, spec)
            connection.call("rename_collection", staging, name)
        except UnreachableError:
            raise
        except StoreError:
            connection.call("drop_collection", staging)
            require_free(connection, name)
            raise
        return self.open(name, connection)

    def forget(self, name: str) -> None:
        """Have the next call look at the collection afresh."""
        if name in self._opened:
            self._opened[name] = self._opened[name][0], float("-inf")


def _identity(collection: Collection) -> tuple[str, Fields, str | None]:
    return collection.name, collection.layout.fields, collection.properties.get(SPECTRAL_PROPERTY)


def _load_released(collection: Collection) -> bool:
    """Load whatever a restart, a rename or an administrator has released, and say if any was."""
    connection, build = collection.connection, SpectralBuild.in_service(collection.properties)
    names = [collection.name, *(build.tables if build else ())]
    released = [name for name in names if connection.load_state(name) in ("NotLoad", "Loading")]
    for name in released:
        connection.load(name)
    return bool(released)


def index_type(connection: Connection, name: str, fields: Fields) -> str:
    """What Milvus has, which an administrator may have replaced under any name."""
    index = connection.call("describe_index", name, fields.vector)
    for other in () if index else connection.call("list_indexes", name, field_name=fields.vector):
        index = connection.call("describe_index", name, other)
    if not index:
        raise StoreError(f"{name!r} has no index on {fields.vector}; create one with MilvusClient")
    return str(index["index_type"])


def find(connection: Connection, name: str) -> str | None:
    """The name to send to Milvus, if the collection exists."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        return None
    # The third look covers a swap that ends between the first two.
    places = (name, retired_name(name), name)
    return next((place for place in places if connection.call("has_collection", place)), None)


def locate(connection: Connection, name: str) -> str:
    if place := find(connection, name):
        return place
    raise CollectionNotFoundError(
        f"there is no collection {name!r}; check the URI, or make it with create_collection or "
        "`manifold-milvus import`"
    )


def require_free(connection: Connection, name: str) -> None:
    if find(connection, check_name(name)):
        raise CollectionExistsError(f"{name!r} exists already; drop it or pick another name")


def require_fields(description: dict[str, Any], name: str) -> Fields:
    if fields := Fields.found_in(description):
        return fields
    raise SpecError(
        f"{name!r} is not a manifold_milvus collection; to search its vectors, copy them with "
        f"`manifold-milvus import NEW --from-collection {name}`"
    )


def our_collections(connection: Connection) -> list[str]:
    names = connection.call("list_collections")
    return [
        name
        for name in sorted(names)
        if not name.startswith(RESERVED_PREFIX)
        and Fields.found_in(connection.call("describe_collection", name))
    ]


def drop_helpers(
    connection: Connection, prefix: str, keep: Callable[[str], bool] = lambda _: False
) -> None:
    for name in connection.call("list_collections"):
        if name.startswith(prefix) and not keep(name):
            connection.call("drop_collection", name)


def create_physical(connection: Connection, name: str, spec: Spec) -> None:
    """The collection, its spec rows and its index, not yet loaded."""
    text = spec.text()
    pieces = [text[part] for part in spans(len(text), _SPEC_PART)]
    parts = [f"{len(pieces)}:{piece}" for piece in pieces]
    layout = Layout(spec, Fields.for_spec(spec, checksum(text)), len(parts))
    connection.call("create_collection", name, schema=layout.schema(), consistency_level="Session")
    connection.call("create_partition", name, SPEC_PARTITION)
    rows = layout.spec_rows(parts)
    for part in spans(len(rows), MESSAGE_BYTES // (codec.LONGEST_TEXT + 4 * layout.vector_dim)):
        Table(connection, name).put(rows[part], SPEC_PARTITION)
    spec.index.create(connection, name, layout.fields.vector, spec.metric)


def _read_layout(connection: Connection, location: str, fields: Fields, name: str) -> Layout:
    connection.load(location)
    # A strong read also brings a new client up to date with everything written before it.
    table = Table(connection.using(consistency_level="Strong"), location)

    def read(parts: range) -> list[str]:
        ids = [fields.spec_id(part) for part in parts]
        return fields.point_texts(table.fetch(ids, fields.points, 2 * codec.LONGEST_TEXT))

    parts = read(range(1))
    count = parts[0].partition(":")[0] if parts else ""
    if count.isdecimal() and len(count) < 5:
        parts += read(range(1, int(count)))
    text = "".join(part.partition(":")[2] for part in parts)
    if checksum(text) != fields.checksum:
        raise DamagedSpecError(
            f"the spec of {name!r} is damaged or missing. Its points are intact: rebuild it with "
            f"`manifold-milvus reindex {name} --manifold ...`"
        )
    return Layout(Spec.parse(text, name), fields, len(parts))
