"""How a reindex announces itself to writers in every process."""

from typing import NamedTuple, Self

from manifold_milvus.schema import Description

LOCK_PROPERTY = "manifold_milvus.reindex"


class ReindexLock(NamedTuple):
    """Writers go on while the copy is made, and wait once it is ``frozen``.

    ``heartbeat`` counts up for as long as the reindex lives. ``name`` outlasts the swap's renames.
    """

    token: str
    name: str
    frozen: bool = False
    heartbeat: int = 0

    @classmethod
    def on(cls, collection: Description) -> Self | None:
        if not (text := collection.properties.get(LOCK_PROPERTY)):
            return None
        token, name, phase, heartbeat = [*text.split(":"), "", "", ""][:4]
        return cls(token, name, phase != "copying", int(heartbeat or 0))

    def as_property(self) -> dict[str, str]:
        phase = "frozen" if self.frozen else "copying"
        return {LOCK_PROPERTY: f"{self.token}:{self.name}:{phase}:{self.heartbeat}"}
