"""Dropping callers who never finish a header, or do not read. uvicorn waits for both for ever."""

import asyncio
from typing import Any, ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from manifold_milvus.serve import limits

# Looks are counted, and not seconds, so that a busy event loop costs no caller its connection.
_LOOK_SECONDS = 1.0
_MOST_IDLE_LOOKS = 10


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP connection, with bounds on what a slow caller can make it hold."""

    # The sizes of the replies that wait to be read, oldest first.
    _unread: ClassVar[dict["Connection", int]] = {}

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._header_bytes = self._idle_looks = 0
        self._last_seen: Any = None
        self._look()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        self._unread.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: Any) -> None:
        super().data_received(data)
        # A request has its scope from its first byte, and its cycle from the end of its header.
        is_in_header = self.cycle is None or self.cycle.scope is not self.scope
        self._header_bytes = self._header_bytes + len(data) if is_in_header else 0
        if self._header_bytes > limits.MOST_HEADER_BYTES:
            self.transport.abort()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread[self] = self.transport.get_write_buffer_size()
        while sum(self._unread.values()) > limits.MOST_UNREAD_BYTES:
            oldest = next(iter(self._unread))
            del self._unread[oldest]
            oldest.transport.abort()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._unread.pop(self, None)

    def _look(self) -> None:
        """A caller is idle unless it waits for a reply, reads one, or has begun a new request."""
        unsent = self.transport.get_write_buffer_size()
        is_waiting = self.cycle is not None and not self.cycle.response_complete and not unsent
        has_moved = (self.cycle, unsent) != self._last_seen
        self._last_seen = self.cycle, unsent
        self._idle_looks = 0 if is_waiting or has_moved else self._idle_looks + 1
        if self._idle_looks < max(_MOST_IDLE_LOOKS, self.timeout_keep_alive):
            self._next_look = self.loop.call_later(_LOOK_SECONDS, self._look)
        else:
            self.transport.abort()  # close() would wait until the reply is read
