"""Every error that the library raises on purpose."""

from collections.abc import Sequence


class ManifoldMilvusError(Exception):
    """Base class of the library's errors."""


class InvalidInputError(ManifoldMilvusError, ValueError):
    """An argument, id, metadata value or file that cannot be used. Nothing was written."""


class InvalidPointError(InvalidInputError):
    """A point that is not on its manifold. ``index`` is the first bad row."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(index, problem)
        self.index = index
        self.problem = problem

    def __str__(self) -> str:
        return f"row {self.index} {self.problem}"


class DuplicateIdError(InvalidInputError):
    """An id that is already stored, or that occurs twice in one batch."""


class ConvergenceError(ManifoldMilvusError, ArithmeticError):
    """An iteration found no answer, and no approximation is passed off as one."""


class CollectionError(ManifoldMilvusError):
    """A collection that is not in the state that the call needs."""


class CollectionNotFoundError(CollectionError):
    """No collection or alias has this name."""


class CollectionExistsError(CollectionError):
    """The name is taken."""


class CollectionBusyError(CollectionError):
    """A reindex or a creation held the collection for longer than the call could wait."""


class SpecError(CollectionError):
    """The collection is not ours, is in a newer format, or has a damaged spec."""


class DamagedSpecError(SpecError):
    """The spec does not match its checksum. A reindex with the manifold rebuilds it."""


class StoreError(ManifoldMilvusError):
    """Milvus refused a request or could not be reached."""


class UnreachableError(StoreError):
    """Milvus gave no answer in time, so asking again at once is pointless."""


class RefusedError(StoreError):
    """Milvus answered a request with an error."""

    COLLECTION_NOT_FOUND = 100

    def __init__(self, verb: str, reason: str, code: int) -> None:
        super().__init__(verb, reason, code)
        self.reason, self.code = reason, code

    def __str__(self) -> str:
        return f"Milvus refused {self.args[0]}: {self.reason}"


class UnsupportedError(RefusedError):
    """This Milvus does not have the request at all."""


class AccessDeniedError(StoreError):
    """The user's roles lack ``privilege``."""

    def __init__(self, privilege: str) -> None:
        super().__init__(privilege)
        self.privilege = privilege

    def __str__(self) -> str:
        return f"Milvus denied the privilege {self.privilege}; grant it to a role of this user"


class DamagedDataError(StoreError):
    """A file that holds rows is missing or unreadable. The message names it."""


class StaleError(StoreError):
    """The collection changed under a call. The library repeats the call before it raises this."""


class ReplacedError(StaleError):
    """The collection was dropped or renamed during a call, and another may have its name."""


class BuildGoneError(StaleError):
    """The hidden collection of a spectral build has been dropped."""

    def __str__(self) -> str:
        return "the spectral build is gone; run build_spectral, or build-spectral"


class PartialWriteError(StoreError):
    """A write failed part-way.

    ``stored`` ids were acknowledged, ``uncertain`` ids were in flight, and the rest of the batch
    was never sent. Upserting the batch again is safe.
    """

    def __init__(
        self, cause: str, stored: Sequence[int | str], uncertain: Sequence[int | str]
    ) -> None:
        super().__init__(cause, stored, uncertain)
        self.cause = cause
        self.stored = list(stored)
        self.uncertain = list(uncertain)

    def __str__(self) -> str:
        return (
            f"the write stopped part-way: {len(self.stored)} rows are stored (.stored), "
            f"{len(self.uncertain)} may be (.uncertain), and the rest are not. "
            f"Send the batch again with upsert. Cause: {self.cause}"
        )
