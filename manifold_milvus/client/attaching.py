"""Taking up a collection that someone else made, and letting it go."""

from manifold_milvus.client.collections import CollectionVerbs
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice
from manifold_milvus.reports import CollectionDescription
from manifold_milvus.store.attaching import attach, detach


class AttachingVerbs(CollectionVerbs):
    def attach(
        self,
        collection_name: str,
        *,
        vector_field: str | None = None,
        manifold: Manifold | ManifoldChoice | str | None = None,
        timeout: float | None = None,
    ) -> CollectionDescription:
        """Choose the vector field or the manifold by which an ordinary collection is searched.

        Without this, it is searched by its only dense vector. Its schema and rows are never
        changed, and its owner goes on writing. Every later client finds it attached. If it has a
        spectral build for another field or manifold, this raises ``CollectionError``.

        Parameters
        ----------
        vector_field : str, optional
            Which dense vector is the point, if there are several.
        manifold : Manifold or str, optional
            By default "sphere" under COSINE and IP, and "euclidean" under L2.

        """
        attach(self._engine.using(timeout), collection_name, vector_field, manifold)
        self.catalog.forget(collection_name)
        return self.describe_collection(collection_name, timeout=timeout)

    def detach(self, collection_name: str, timeout: float | None = None) -> None:
        """Remove all that ``attach`` and ``build_spectral`` added to a collection, if anything.

        A manifold collection cannot be detached, and raises ``CollectionError``.
        """
        self.catalog.stores.disk.discard(detach(self._engine.using(timeout), collection_name))
        self.catalog.forget(collection_name)
