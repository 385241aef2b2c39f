"""What the LangChain and LlamaIndex adapters share."""

import threading
from typing import Literal

from manifold_milvus.client import ManifoldClient
from manifold_milvus.engine import MilvusClient
from manifold_milvus.store.build_table import table_in_service

Ranking = Literal["geodesic", "spectral", "fsr", "diffusion"]


class StoreCollection:
    """A framework's collection. It is attached on first use, as the store may create it late."""

    def __init__(self, milvus: MilvusClient, name: str, vector_field: str | None) -> None:
        self.name, self._client, self._field = name, ManifoldClient(milvus), vector_field
        self._is_attached, self._lock = False, threading.Lock()

    def client(self) -> ManifoldClient:
        with self._lock:
            if not self._is_attached:
                self._client.attach(self.name, vector_field=self._field)
                self._is_attached = True
        return self._client

    def exists(self) -> bool:
        return self._is_attached or self._client.has_collection(self.name)

    def ranking(self, wanted: Ranking | None) -> Ranking:
        """Unless one is named: spectral once there is a build, and until then geodesic."""
        collection = self.client().catalog.open(self.name, recent=True)
        return wanted or ("spectral" if table_in_service(collection.properties) else "geodesic")
