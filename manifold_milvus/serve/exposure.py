"""What a service without a list of collections serves: those that we made or attached."""

from contextlib import suppress

from manifold_milvus.aio import AsyncManifoldClient
from manifold_milvus.client import ManifoldClient
from manifold_milvus.engine import Engine
from manifold_milvus.errors import CollectionNotFoundError
from manifold_milvus.schema import Description
from manifold_milvus.store import helpers
from manifold_milvus.store.catalog import Catalog


def not_served(name: str) -> CollectionNotFoundError:
    """It does not tell whether the collection exists."""
    return CollectionNotFoundError(f"there is no collection {name!r} here")


class OursOnlyClient(AsyncManifoldClient):
    """To this client, a collection that is neither ours nor attached does not exist."""

    def _connect(self) -> ManifoldClient:
        client = super()._connect()
        client.catalog = _OursOnlyCatalog(client.catalog.stores)
        return client


class _OursOnlyCatalog(Catalog):
    # A check before each call would miss an alias that moves between the two.
    def _locate(self, engine: Engine, name: str) -> Description:
        with suppress(CollectionNotFoundError):
            found = super()._locate(engine, name)
            if helpers.checksum_of(found):
                return found
        raise not_served(name)
