"""Adding the property that attaches a collection, and removing all that is ours of it."""

from manifold_milvus.engine import Engine
from manifold_milvus.errors import CollectionError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice
from manifold_milvus.store import helpers, swap
from manifold_milvus.store.attached import Attachment
from manifold_milvus.store.build_table import table_in_service
from manifold_milvus.store.layout import Fields
from manifold_milvus.store.names import ATTACHED_PROPERTY, BUILD_NUMBER_PROPERTY, SPECTRAL_PROPERTY

_OUR_PROPERTIES = {ATTACHED_PROPERTY, BUILD_NUMBER_PROPERTY, SPECTRAL_PROPERTY}


def attach(
    engine: Engine, name: str, field: str | None, manifold: Manifold | ManifoldChoice | str | None
) -> None:
    """Attaching again changes nothing unless it names another field or manifold."""
    found = swap.locate(engine, name)
    if Fields.found_in(found):
        raise CollectionError(f"{name!r} is a manifold collection already, and needs no attaching")
    former = Attachment.on(found)
    if former and field in (None, former.vector_field):
        field, manifold = former.vector_field, manifold or Manifold.from_spec(former.manifold)
    wanted = Attachment.plan(engine, found, field, manifold)
    if former and former.is_same_as(wanted):
        return
    if former and table_in_service(found.properties):
        raise CollectionError(
            f"{name!r} has a spectral build on {former.vector_field!r}, which another field or "
            "manifold would discard; to do that, detach it first"
        )
    if former:
        detach(engine, found.name)
    engine.set_properties(found, {ATTACHED_PROPERTY: wanted.model_dump_json()})
    helpers.drop_orphans(engine, found.name)


def detach(engine: Engine, name: str) -> tuple[str, ...]:
    """It returns the prefixes of the hidden collections that it dropped."""
    found = swap.find(engine, name)
    if found and Fields.found_in(found):
        raise CollectionError(
            f"{name!r} is a manifold collection, not an attached one; drop it instead"
        )
    own = helpers.helper_prefixes(found) if found else ()
    if found and (ours := found.properties.keys() & _OUR_PROPERTIES):
        engine.remove_properties(found, sorted(ours))
    helpers.drop_unused(engine, own)
    return own + helpers.drop_orphans(engine, found.name if found else name)
