"""Pools connections to one Redis server, with pipelines, deadlines, raw replies and no retries.

redis-py's connections are used directly. Its client would turn an entry's fields into a dict, which loses
repeated header names, and would send a write again after a timeout.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from hiredis import pack_command
from redis import exceptions
from redis.asyncio.connection import AbstractConnection, Connection, SSLConnection, UnixDomainSocketConnection

from geowatch.brokers.errors import BrokerDown, BrokerError, LoginFailed
from geowatch.brokers.redis.errors import connection_error, reply_error
from geowatch.config.redis import RedisSettings
from geowatch.config.section import read_secret
from geowatch.errors import BadInput

Argument = str | bytes | int
Command = tuple[Argument, ...]

_MAX_IDLE_CONNECTIONS = 8
_PIPELINE_COMMANDS = 2000


def script(name: str) -> bytes:
    return (files(__package__) / "scripts" / f"{name}.lua").read_bytes()


def pairs(reply: list[Any]) -> dict[bytes, Any]:
    return dict(zip(reply[::2], reply[1::2], strict=True))


def checked(reply: Any) -> Any:
    if isinstance(reply, BrokerError):
        raise reply
    return reply


class RedisConnection:
    def __init__(self, settings: RedisSettings) -> None:
        self._settings = settings
        self._server = settings.server
        self.address = self._server.address
        self.user = settings.username or self._server.username or "default"
        self._idle: list[AbstractConnection] = []
        self._busy: set[AbstractConnection] = set()
        self._slots = asyncio.Semaphore(64)
        self._closed = False

    async def call(self, *command: Argument, blocks: float = 0) -> Any:
        return checked((await self._exchange([command], blocks))[0])

    async def call_all(self, commands: Sequence[Command]) -> list[Any]:
        """Send commands in a pipeline, and raise the first error."""
        return [checked(reply) for reply in await self.pipeline(commands)]

    async def pipeline(self, commands: Sequence[Command]) -> list[Any]:
        """Send commands in a pipeline. A failed command has a `BrokerError` as its reply."""
        replies = []
        for start in range(0, len(commands), _PIPELINE_COMMANDS):
            replies += await self._exchange(commands[start : start + _PIPELINE_COMMANDS], 0)
        return replies

    async def close(self) -> None:
        self._closed = True
        connections, self._idle = [*self._idle, *self._busy], []
        for connection in connections:
            await _disconnect(connection)

    async def _exchange(self, commands: Sequence[Command], blocks: float) -> list[Any]:
        request = b"".join(map(pack_command, commands))  # type: ignore[arg-type]
        try:
            async with asyncio.timeout(self._settings.timeout + blocks), self._slots:
                replies = await self._send_and_read(await self._acquire(), request, len(commands))
        except (exceptions.RedisError, OSError) as error:
            raise connection_error(error, self.address) from None
        return [
            reply_error(reply, command, self.user) if isinstance(reply, Exception) else reply
            for reply, command in zip(replies, commands, strict=True)
        ]

    async def _send_and_read(self, connection: AbstractConnection, request: bytes, count: int) -> list[Any]:
        self._busy.add(connection)
        replies: list[Any] = []
        try:
            if not connection.is_connected:
                await connection.connect()  # type: ignore[no-untyped-call]
            await connection.send_packed_command(request, check_health=False)
            for _ in range(count):
                try:
                    replies.append(await connection.read_response())
                except exceptions.ResponseError as refusal:
                    replies.append(refusal)
        finally:
            self._busy.discard(connection)
            if len(replies) == count and not self._closed and len(self._idle) < _MAX_IDLE_CONNECTIONS:
                self._idle.append(connection)
            else:
                await _disconnect(connection)
        return replies

    async def _acquire(self) -> AbstractConnection:
        if self._closed:
            raise BrokerDown(f"The connection to {self.address} has been closed.")
        while self._idle:
            connection = self._idle.pop()
            if await _is_open(connection):
                return connection
            await _disconnect(connection)
        return self._new_connection()

    def _new_connection(self) -> AbstractConnection:
        """Make a connection. Secrets are read each time, so rotating one needs no restart."""
        settings, server = self._settings, self._server
        try:
            password = read_secret(settings.password_file) if settings.password_file else server.password
        except BadInput as error:
            raise LoginFailed.with_fix(str(error), "Check password_file under [redis].") from None
        username = settings.username or server.username
        options: dict[str, Any] = {
            "db": server.database,
            "username": username,
            "password": password or ("" if username else None),
            "protocol": 2,
            "socket_timeout": None,
            "socket_connect_timeout": None,
            "socket_read_size": 1 << 18,
        }
        if server.scheme == "unix":
            return UnixDomainSocketConnection(path=server.host, **options)
        options |= {"host": server.host, "port": server.port, "socket_keepalive": True}
        if server.scheme == "redis":
            return Connection(**options)
        paths = {"ca_certs": settings.ca_file, "certfile": settings.cert_file, "keyfile": settings.key_file}
        for option, path in paths.items():
            if path is not None and not path.is_file():
                raise LoginFailed.with_fix(
                    f"Cannot read {path}: there is no such file.", "Correct it under [redis]."
                )
            options[f"ssl_{option}"] = path and str(path)
        # An empty passphrase makes an encrypted key fail, where OpenSSL would ask at the terminal.
        return SSLConnection(ssl_check_hostname=True, ssl_password="", **options)


async def _is_open(connection: AbstractConnection) -> bool:
    """Return False if the server has closed the connection, as it does on a restart or an idle timeout."""
    try:
        return not await connection.can_read()
    except (exceptions.RedisError, OSError):
        return False


async def _disconnect(connection: AbstractConnection) -> None:
    with contextlib.suppress(exceptions.RedisError, OSError):
        await connection.disconnect(nowait=True)
