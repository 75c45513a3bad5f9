"""Connections to brokers: one request at a time on each, under a deadline, dropped at any doubt."""

import asyncio
import math
import time
from collections import defaultdict
from typing import Any, Literal, NamedTuple

from aiokafka.conn import AIOKafkaConnection
from aiokafka.errors import KafkaConnectionError, SaslAuthenticationFailed
from aiokafka.protocol.admin import ApiVersionRequest, SaslAuthenticateRequest

from geowatch.brokers.errors import BrokerDown, BrokerError
from geowatch.brokers.kafka.auth.login import client_options
from geowatch.brokers.kafka.errors import translate
from geowatch.brokers.kafka.protocol.wire import KafkaRequest
from geowatch.config.kafka import KafkaSettings

Lane = Literal["control", "records", "waiting"]

# Kafka serves a connection's requests in turn, so a poll must not queue behind records or a long wait.
LANE_WIDTH: dict[Lane, int] = {"control": 4, "records": 4, "waiting": 64}
IDLE_SECONDS = 120
RENEW_AFTER = 0.8
"""The part of a login's lifetime for which its connection is used."""


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class _Connection(AIOKafkaConnection):  # type: ignore[misc]
    renew_at = math.inf
    _abandoned = False

    def is_due(self) -> bool:
        return time.monotonic() >= self.renew_at

    def api_keys(self) -> frozenset[int]:
        return frozenset(self._versions)

    def send(self, request: Any, expect_response: bool = True) -> Any:
        if self._abandoned:  # aiokafka ignores a close that comes while it is still connecting.
            raise KafkaConnectionError
        reply = super().send(request, expect_response)
        return self._login_step(reply) if isinstance(request, SaslAuthenticateRequest) else reply

    async def _login_step(self, pending: Any) -> Any:
        """aiokafka overlooks the login's lifetime, and takes a token's refusal for success."""
        reply = await pending
        if self._sasl_mechanism == "OAUTHBEARER" and reply.sasl_auth_bytes:
            raise SaslAuthenticationFailed
        if lifetime_ms := getattr(reply, "session_lifetime_ms", 0):
            self.renew_at = time.monotonic() + RENEW_AFTER * lifetime_ms / 1000
        return reply

    def close(self, reason: Any = None, exc: Any = None) -> Any:
        """A polite close would wait for a frozen broker to take what is still unsent."""
        self._abandoned = True
        if self._writer is not None:
            self._writer.transport.abort()
        return super().close(reason, exc)


class Connections:
    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._idle: dict[Address, list[_Connection]] = defaultdict(list)
        self._busy: set[_Connection] = set()
        self._lanes: dict[tuple[Address, Lane], asyncio.Semaphore] = {}
        self._offered: dict[Address, frozenset[int]] = {}
        self.closed = False
        self.requests = 0

    async def ask(self, address: Address, request: Any, lane: Lane = "control", wait: float = 0) -> Any:
        """Send a `KafkaRequest` or one of aiokafka's requests. It must be safe to send twice."""
        if (address, lane) not in self._lanes:
            self._lanes[address, lane] = asyncio.Semaphore(LANE_WIDTH[lane])
        try:
            async with asyncio.timeout(self._settings.timeout + wait), self._lanes[address, lane]:
                reply = await self._ask(address, request)
            return request.decode(*reply) if isinstance(request, KafkaRequest) else reply
        except Exception as error:
            failure = translate(error, self._settings, address=str(address))
        # Raised out here, it keeps no link to frames that held a login.
        raise type(failure)(str(failure))

    async def offers(self, address: Address, api_key: int) -> bool:
        if address not in self._offered:
            await self.ask(address, ApiVersionRequest())
        return api_key in self._offered[address]

    async def _ask(self, address: Address, request: Any) -> Any:
        while True:
            connection = reused = self._reuse(address)
            try:
                connection = reused or await self._open(address)
                return await self._exchange(address, connection, request)
            except (KafkaConnectionError, ConnectionResetError) as error:
                # An old connection may predate a restart or its login's end, so try a new one.
                if reused is None and not (connection and connection.is_due()):
                    raise self._hung_up(address, error) from None
                self._drop_idle(address)

    def _hung_up(self, address: Address, error: Exception) -> BrokerError:
        """A listener that expects another protocol closes the connection without a word."""
        self._refuse_if_closed()
        failure = translate(error, self._settings, address=str(address))
        if type(failure) is not BrokerDown:
            return failure
        keys = "security_protocol and cert_file" if self._settings.uses_tls else "security_protocol"
        return BrokerDown(f"Kafka at {address} hung up at once: if it is running, check {keys}.")

    def _reuse(self, address: Address) -> _Connection | None:
        idle = self._idle[address]
        while idle:
            if (connection := idle.pop()).connected() and not connection.is_due():
                return connection
            connection.close()
        return None

    async def _open(self, address: Address) -> _Connection:
        self._refuse_if_closed()
        if self._settings.uses_tls:
            options = await asyncio.to_thread(client_options, self._settings)
        else:
            options = client_options(self._settings)
        del options["bootstrap_servers"]
        connection = _Connection(
            *address, request_timeout_ms=3_600_000, max_idle_ms=IDLE_SECONDS * 1000, **options
        )
        self._busy.add(connection)
        try:
            await connection.connect()
        finally:
            self._busy.discard(connection)
        self._offered[address] = connection.api_keys()
        return connection

    async def _exchange(self, address: Address, connection: _Connection, request: Any) -> Any:
        self._busy.add(connection)
        in_step = False
        try:
            self._refuse_if_closed()
            in_step = True  # A call that the broker does not offer fails before anything is sent.
            pending = connection.send(request)
            in_step = False
            self.requests += 1
            reply = await pending
            in_step = True
            return reply
        finally:
            self._busy.discard(connection)
            if in_step and not self.closed:
                self._idle[address].append(connection)
            else:
                connection.close()

    def _refuse_if_closed(self) -> None:
        if self.closed:
            raise BrokerDown(f"The connection to Kafka at {self._settings.bootstrap} has been closed.")

    def _drop_idle(self, address: Address) -> None:
        for connection in self._idle.pop(address, ()):
            connection.close()

    async def close(self) -> None:
        self.closed = True
        for address in list(self._idle):
            self._drop_idle(address)
        for connection in list(self._busy):
            connection.close()
        await asyncio.sleep(0)  # The loop closes the sockets on its next turn.
