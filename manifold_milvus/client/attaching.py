"""Taking up a collection that someone else made, and letting it go."""

from manifold_milvus.client.collections import CollectionVerbs
from manifold_milvus.engine import Engine
from manifold_milvus.errors import CollectionError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice
from manifold_milvus.reports import CollectionDescription
from manifold_milvus.store import helpers, swap
from manifold_milvus.store.attached import Attachment
from manifold_milvus.store.build_table import table_in_service
from manifold_milvus.store.layout import Fields
from manifold_milvus.store.names import (
    ATTACHED_PROPERTY,
    BUILD_NUMBER_PROPERTY,
    SPECTRAL_PROPERTY,
)

_OUR_PROPERTIES = {ATTACHED_PROPERTY, BUILD_NUMBER_PROPERTY, SPECTRAL_PROPERTY}


class AttachingVerbs(CollectionVerbs):
    def attach(
        self,
        collection_name: str,
        *,
        vector_field: str | None = None,
        manifold: Manifold | ManifoldChoice | str | None = None,
        timeout: float | None = None,
    ) -> CollectionDescription:
        """Make an ordinary collection searchable where it is.

        Its schema and rows are never changed, and its owner goes on writing. Every later client
        finds it attached.

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        vector_field : str, optional
            Which dense vector is the point, if there are several.
        manifold : Manifold or str, optional
            By default "sphere" under COSINE, or under IP among vectors of unit length, and
            "euclidean" under L2.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Returns
        -------
        CollectionDescription
            The collection as it is now.

        Raises
        ------
        CollectionNotFoundError
            If there is no such collection.
        InvalidInputError
            If the vector field or the manifold must be named, or does not suit.
        CollectionError
            If it has a spectral build for another field or manifold.
        """
        _attach(self._engine.using(timeout), collection_name, vector_field, manifold)
        self.catalog.forget(collection_name)
        return self.describe_collection(collection_name, timeout=timeout)

    def detach(self, collection_name: str, timeout: float | None = None) -> None:
        """Remove all that ``attach`` and ``build_spectral`` added to a collection, if anything.

        Parameters
        ----------
        collection_name : str
            The collection's name, or an alias.
        timeout : float, optional
            Seconds to wait for each request. By default, the client's.

        Raises
        ------
        CollectionError
            If it is a manifold collection, not an attached one.
        """
        self.catalog.stores.disk.discard(_detach(self._engine.using(timeout), collection_name))
        self.catalog.forget(collection_name)


def _attach(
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
    if former and former.replaced(nonce=wanted.nonce) == wanted:
        return
    if former and table_in_service(found.properties):
        raise CollectionError(
            f"{name!r} has a spectral build on {former.vector_field!r}, which another field or "
            "manifold would discard; to do that, detach it first"
        )
    if former:
        _detach(engine, found.name)
    engine.set_properties(found, {ATTACHED_PROPERTY: wanted.model_dump_json()})
    helpers.drop_orphans(engine, found.name)


def _detach(engine: Engine, name: str) -> tuple[str, ...]:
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
