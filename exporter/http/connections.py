"""Accepts connections, and limits their number, their time and the memory of their replies.

At a limit, the connection that has been inactive for longest is closed. So clients that send or read
nothing cannot use up the open files, or keep out a health check.
"""

import asyncio
import contextlib
import logging
import resource
import socket
import ssl
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.typedefs import Handler

from exporter.http.packed import PackedBody, PackedResponse
from geowatch.tasks import cancel_and_wait

log = logging.getLogger(__name__)

FIRST_REQUEST_SECONDS = 10
IDLE_SECONDS = 75
"""The time that a client may take for its next request, or to read the next piece of a reply."""
MAX_CONNECTIONS = 4096
"""The limit is lower if the process may open fewer than twice this many files."""
MAX_UNSENT_BYTES = 100 << 20
"""The limit for all large replies that are being sent. Clients that share a body count once."""

_PIECE_BYTES = 64 << 10
_CHECK_SECONDS = 1


@dataclass(eq=False)
class _Connection:
    opening: asyncio.Task[None] = field(init=False)
    transport: asyncio.Transport | None = None
    """None during the TLS handshake."""
    deadline: float | None = None
    """None while a handler runs."""
    body: bytes | PackedBody = b""


def _pieces(body: bytes | PackedBody) -> Iterable[bytes]:
    if isinstance(body, PackedBody):
        return body
    return (body[start : start + _PIECE_BYTES] for start in range(0, len(body), _PIECE_BYTES))


class ClientConnections:
    def __init__(self) -> None:
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._limit = MAX_CONNECTIONS if files < 0 else min(MAX_CONNECTIONS, files // 2)
        self._open: dict[_Connection, None] = {}
        """In the order of their last activity."""
        self._by_transport: dict[asyncio.BaseTransport | None, _Connection] = {}

    async def accept(
        self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
        """Serve the clients of one listening socket, until cancelled."""
        loop = asyncio.get_running_loop()

        async def open_transport(connection: _Connection, client: socket.socket) -> None:
            try:
                connection.transport, _ = await loop.connect_accepted_socket(protocol, client, ssl=tls)
                self._by_transport[connection.transport] = connection
            except OSError:
                self._close(connection)

        try:
            while True:
                try:
                    client, _ = await loop.sock_accept(listener)
                except OSError as error:
                    log.warning("cannot accept a connection", extra={"error": str(error)})
                    await asyncio.sleep(_CHECK_SECONDS)
                    continue
                self._make_room()
                connection = _Connection()
                self._set_active(connection, FIRST_REQUEST_SECONDS)
                connection.opening = asyncio.create_task(open_transport(connection, client))
                await asyncio.sleep(0)  # The task takes over the socket before anything can cancel it.
        finally:
            await cancel_and_wait(connection.opening for connection in self._open)

    async def close_expired(self) -> None:
        """Close the connections that are past their deadline, until cancelled."""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            self._forget_closed()
            now = time.monotonic()
            for connection in list(self._open):
                if connection.deadline is not None and connection.deadline < now:
                    self._close(connection)

    @web.middleware
    async def middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        await asyncio.sleep(0)  # A first request can arrive before its transport is recorded.
        connection = self._by_transport.get(request.transport)
        if connection is None:
            return await handler(request)
        self._set_active(connection, None)
        try:
            response = await handler(request)
            body = response.body if isinstance(response, web.Response) and request.method != "HEAD" else None
            if body is not None and isinstance(response, PackedResponse):
                return await self._send_in_pieces(connection, request, response, response.packed)
            if isinstance(body, bytes) and len(body) > _PIECE_BYTES:
                return await self._send_in_pieces(connection, request, response, body)
            return response
        finally:
            connection.body = b""
            if connection in self._open:
                self._set_active(connection, IDLE_SECONDS)

    async def _send_in_pieces(
        self,
        connection: _Connection,
        request: web.Request,
        response: web.StreamResponse,
        body: bytes | PackedBody,
    ) -> web.StreamResponse:
        """One write would copy the whole body for each client that does not read."""
        connection.body = body
        self._limit_unsent(connection)
        stream = web.StreamResponse(status=response.status, headers=response.headers)
        stream.content_length = len(body)
        with contextlib.suppress(ConnectionError):
            await stream.prepare(request)
            for piece in _pieces(body):
                if connection not in self._open:
                    break
                self._set_active(connection, IDLE_SECONDS)
                await stream.write(piece)
        return stream

    def _limit_unsent(self, newest: _Connection) -> None:
        counted, total = {id(newest.body)}, len(newest.body)
        for connection in reversed(list(self._open)):
            if connection.body and id(connection.body) not in counted:
                if total + len(connection.body) > MAX_UNSENT_BYTES:
                    self._close(connection)
                else:
                    counted.add(id(connection.body))
                    total += len(connection.body)

    def _make_room(self) -> None:
        if len(self._open) >= self._limit:
            self._forget_closed()
        if len(self._open) >= self._limit:
            waiting = (connection for connection in self._open if connection.deadline is not None)
            self._close(next(waiting, next(iter(self._open))))
            log.warning("too many connections; the least active are closed", extra={"limit": self._limit})

    def _set_active(self, connection: _Connection, seconds: float | None) -> None:
        connection.deadline = None if seconds is None else time.monotonic() + seconds
        self._open.pop(connection, None)
        self._open[connection] = None

    def _forget_closed(self) -> None:
        for connection in list(self._open):
            transport = connection.transport
            if transport is not None and transport.is_closing() and not transport.get_write_buffer_size():
                del self._open[connection], self._by_transport[transport]

    def _close(self, connection: _Connection) -> None:
        self._open.pop(connection, None)
        self._by_transport.pop(connection.transport, None)
        if connection.transport is None:
            connection.opening.cancel()
        else:
            connection.transport.abort()
