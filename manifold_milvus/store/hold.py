"""How a reindex announces itself to writers in every process."""

from typing import NamedTuple, Self

from manifold_milvus.schema import Description

HOLD_PROPERTY = "manifold_milvus.reindex"


class Hold(NamedTuple):
    """Writers go on while the copy is made, and wait once it is ``frozen``.

    ``beat`` counts up for as long as the reindex lives. ``name`` outlasts the swap's renames.
    """

    token: str
    name: str
    frozen: bool = False
    beat: int = 0

    @classmethod
    def on(cls, collection: Description) -> Self | None:
        if not (text := collection.properties.get(HOLD_PROPERTY)):
            return None
        token, name, phase, beat = [*text.split(":"), "", "", ""][:4]
        return cls(token, name, phase != "copying", int(beat or 0))

    def as_property(self) -> dict[str, str]:
        phase = "frozen" if self.frozen else "copying"
        return {HOLD_PROPERTY: f"{self.token}:{self.name}:{phase}:{self.beat}"}
