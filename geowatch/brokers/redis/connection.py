"""Connections to one server: pipelines with a deadline, raw replies, and no silent retries.

redis-py's connections are used directly. Its client would turn an entry's fields into a dict, which
loses repeated header names, and would send a write again after a time-out.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from hiredis import pack_command
from redis import exceptions
from redis.asyncio.connection import AbstractConnection, Connection, SSLConnection, UnixDomainSocketConnection

from geowatch.brokers.errors import BrokerDown, BrokerError, Denied, LoginFailed, Unsupported
from geowatch.config.redis import RedisSettings
from geowatch.config.section import read_secret
from geowatch.errors import BadInput
from geowatch.text import printable

_CLUSTER = (exceptions.AskError, exceptions.ClusterCrossSlotError, exceptions.ClusterDownError)
_CONTAINERS = ("XINFO", "XGROUP")


class Missing(BrokerError):
    """The stream or the group is not there, or the key holds something else."""


class KeyDenied(Denied):
    """The user may run the command, but not on this key."""


def of_connection(error: Exception, address: str) -> BrokerDown:
    said = printable(str(error), 200).rstrip(".")
    if isinstance(error, exceptions.AuthenticationError | exceptions.AuthenticationWrongNumberOfArgsError):
        return LoginFailed(f"Redis at {address} refused the login. Check username and password_file.")
    if isinstance(error, exceptions.BusyLoadingError):
        return BrokerDown(f"Redis at {address} is loading its data after a start. Wait for it.")
    if any(word in said.lower() for word in ("ssl", "certificate")):
        return LoginFailed(f"TLS with {address} failed: {said}. Check ca_file, cert_file and the host name.")
    if isinstance(error, TimeoutError | exceptions.TimeoutError):
        return BrokerDown(f"Redis at {address} did not answer in time. Check the server and the network.")
    if isinstance(error, exceptions.ResponseError):
        # While connecting, the reply may quote the arguments of AUTH.
        return LoginFailed(f"Redis at {address} refused the login or the database number. Check the url.")
    if isinstance(error, exceptions.InvalidResponse):
        return BrokerDown(f"What answers at {address} is not Redis. Check the url's scheme and port.")
    return BrokerDown(f"Cannot reach Redis at {address} ({said}). Check the url, and whether it needs TLS.")


def of_reply(error: Exception, command: Sequence[object], user: str) -> BrokerError:
    # An unknown command's reply goes on to quote its arguments, which may be a payload.
    said = printable(str(error).split(", with args")[0].split(" script: ")[0], 200).rstrip(".")
    name, key = _name_and_key(command)
    if isinstance(error, exceptions.NoPermissionError) or "can't run this command" in said:
        return _denied(said, name, key, user)
    if isinstance(error, exceptions.OutOfMemoryError):
        return BrokerError(
            "Redis is out of memory and takes no writes. Raise maxmemory, or trim streams (max_entries)."
        )
    if isinstance(error, exceptions.ReadOnlyError):
        return BrokerError("This Redis is a read-only replica. Point the url at the primary.")
    if isinstance(error, _CLUSTER):
        return Unsupported(
            f"This is a Redis Cluster, and the keys of {name} {key} are not all in one slot of this node. "
            "Give all topics one hash tag, as in {geo}.raw, and point the url at the node that holds it."
        )
    if said.startswith(("NOGROUP", "WRONGTYPE", "no such key", "UNBLOCKED")):
        return Missing(f"Redis has no such stream or group for {name} {key}: {said}.")
    if said.startswith(("unknown command", "unknown subcommand")):
        return Unsupported(f"This server has no {name}. geowatch needs Redis 7.0 or later.")
    return BrokerError(f"Redis refused {name} {key}: {said}.")


def _denied(said: str, name: str, key: str, user: str) -> Denied:
    if "key" in said and "to run" not in said:
        pattern = f"{key.rpartition(':')[0] or key}*"
        return KeyDenied(f"Redis user {user} may not use {name} on {key}. Run: ACL SETUSER {user} ~{pattern}")
    if "can't run this command" in said or ("script" in said and "to run" not in said):
        return Denied(f"Redis user {user} lacks a command that a script uses. See the ACLs in docs/redis.md.")
    right = name.lower().replace(" ", "|")
    return Denied(f"Redis user {user} may not run {name}. Run: ACL SETUSER {user} +{right}")


def _name_and_key(command: Sequence[object]) -> tuple[str, str]:
    name = str(command[0])
    if name in _CONTAINERS:
        name, at = f"{name} {command[1]}", 2
    elif name.startswith("EVAL"):
        at = 3
    else:
        at = command.index("STREAMS") + 1 if name.startswith("XREAD") else 1
    key = command[at] if at < len(command) else ""
    return name, printable(key if isinstance(key, bytes) else str(key), 200)


Argument = str | bytes | int
Command = tuple[Argument, ...]

_IDLE_CONNECTIONS = 8
_PIPELINE = 2000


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
        self._seats = asyncio.Semaphore(64)
        self._closed = False

    async def call(self, *command: Argument, blocks: float = 0) -> Any:
        return checked((await self._exchange([command], blocks))[0])

    async def all(self, commands: Sequence[Command]) -> list[Any]:
        """Pipelined; raises the first refusal."""
        return [checked(reply) for reply in await self.each(commands)]

    async def each(self, commands: Sequence[Command]) -> list[Any]:
        """Pipelined; a refused command gives a `BrokerError` in place of its reply."""
        replies = []
        for start in range(0, len(commands), _PIPELINE):
            replies += await self._exchange(commands[start : start + _PIPELINE], 0)
        return replies

    async def close(self) -> None:
        self._closed = True
        connections, self._idle = [*self._idle, *self._busy], []
        for connection in connections:
            await _drop(connection)

    async def _exchange(self, commands: Sequence[Command], blocks: float) -> list[Any]:
        request = b"".join(map(pack_command, commands))  # type: ignore[arg-type]
        try:
            async with asyncio.timeout(self._settings.timeout + blocks), self._seats:
                replies = await self._converse(await self._borrow(), request, len(commands))
        except (exceptions.RedisError, OSError) as error:
            raise of_connection(error, self.address) from None
        return [
            of_reply(reply, command, self.user) if isinstance(reply, Exception) else reply
            for reply, command in zip(replies, commands, strict=True)
        ]

    async def _converse(self, connection: AbstractConnection, request: bytes, count: int) -> list[Any]:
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
            if len(replies) == count and not self._closed and len(self._idle) < _IDLE_CONNECTIONS:
                self._idle.append(connection)
            else:
                await _drop(connection)
        return replies

    async def _borrow(self) -> AbstractConnection:
        if self._closed:
            raise BrokerDown(f"The connection to {self.address} has been closed.")
        while self._idle:
            connection = self._idle.pop()
            if await _sound(connection):
                return connection
            await _drop(connection)
        return self._connection()

    def _connection(self) -> AbstractConnection:
        """Secrets are read for each new connection, so a rotated one needs no restart."""
        settings, server = self._settings, self._server
        try:
            password = read_secret(settings.password_file) if settings.password_file else server.password
        except BadInput as error:
            raise LoginFailed(str(error)) from None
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
                raise LoginFailed(f"Cannot read {path}: there is no such file. Correct it under [redis].")
            options[f"ssl_{option}"] = path and str(path)
        # An empty passphrase makes an encrypted key fail, where OpenSSL would ask at the terminal.
        return SSLConnection(ssl_check_hostname=True, ssl_password="", **options)


async def _sound(connection: AbstractConnection) -> bool:
    """False once the server has hung up, as it does on a restart or an idle time-out."""
    try:
        return not await connection.can_read()
    except (exceptions.RedisError, OSError):
        return False


async def _drop(connection: AbstractConnection) -> None:
    with contextlib.suppress(exceptions.RedisError, OSError):
        await connection.disconnect(nowait=True)
