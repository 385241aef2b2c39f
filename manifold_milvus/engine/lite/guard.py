"""Every request to a Lite takes its turn, and is on disk before it is answered.

Left alone, Lite loses rows when writes overlap, and hides rows from a read during a flush.
"""

import math
import time
from contextlib import ExitStack
from typing import Any

import grpc
from pymilvus.grpc_gen import common_pb2

from manifold_milvus.engine.lite.database import Database
from manifold_milvus.errors import StoreError, UnreachableError

_HANDSHAKES = ("Connect", "GetVersion", "CheckHealth")
_READS = ("Describe", "Get", "Has", "List", "Show", "Query", "Search", "HybridSearch")
_ROW_CHANGES = ("Insert", "Upsert", "Delete", "Flush")
_QUICK_ROWS, _QUICK_BYTES = 100, 2**16


class Guard:
    def __init__(self, database: Database) -> None:
        self._database = database
        # By ``time.monotonic``, when anything but rows last changed.
        self.catalog_changed_at = -math.inf

    def answer(self, verb: str, request: Any, context: Any) -> Any:
        """A request that came through gRPC."""
        try:
            return self.serve(verb, request, context, context.time_remaining())
        except UnreachableError as error:
            context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, str(error))
        except (StoreError, OSError, ValueError) as error:
            # A code that pymilvus does not retry.
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))

    def serve(self, verb: str, request: Any, context: Any, timeout: float | None) -> Any:
        database, handle = self._database, getattr(self._database.servicer, verb)
        if verb in _HANDSHAKES:
            return handle(request, context)
        db_name = database.servicer._database_name(request, context)
        with database.turn(timeout):
            if verb == "DescribeCollection":
                reply = handle(request, context)
                reply.collectionID = database.id_of(db_name, reply.collection_name)
                return reply
            if verb.startswith(_READS):
                return handle(request, context)
            if verb in _ROW_CHANGES:
                return self._change(verb, request, context, db_name)
            self.catalog_changed_at = math.inf
            try:
                return self._change_catalog(verb, request, context, db_name)
            finally:
                self.catalog_changed_at = time.monotonic()

    def _change_catalog(self, verb: str, request: Any, context: Any, db_name: str) -> Any:
        database = self._database
        if verb == "DropCollection":
            database.drop(db_name, request.collection_name)
            return common_pb2.Status()
        if verb == "CreateCollection":
            database.clear_remains(db_name, request.collection_name)
        if verb == "RenameCollection":
            with database.renaming(db_name, request.oldName, request.newName):
                return self._change(verb, request, context, db_name)
        reply = self._change(verb, request, context, db_name)
        database.sync_names(db_name, _subjects(request))
        return reply

    def _change(self, verb: str, request: Any, context: Any, db_name: str) -> Any:
        database = self._database
        names = [name for name in _subjects(request) if database.has(db_name, name)]
        with ExitStack() as changes:
            for name in names:
                changes.enter_context(
                    database.changing(db_name, name, slow=_is_slow(verb, request))
                )
            reply = getattr(database.servicer, verb)(request, context)
            # Lite puts its exceptions into the reply.
            if getattr(reply, "status", reply).code:
                for name in names:
                    database.abandon(db_name, name)
            return reply


def _subjects(request: Any) -> list[str]:
    """The collections that a request names."""
    names = [getattr(request, member, "") for member in ("collection_name", "oldName")]
    return [name for name in (*names, *getattr(request, "collection_names", ())) if name]


def _is_slow(verb: str, request: Any) -> bool:
    is_large = getattr(request, "num_rows", 0) > _QUICK_ROWS or request.ByteSize() > _QUICK_BYTES
    return is_large or verb not in ("Insert", "Upsert", "Delete")
