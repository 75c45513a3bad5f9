"""Pools connections to brokers. Each carries one request at a time, and is closed after any failure."""

import asyncio
from collections import defaultdict
from typing import Any, Literal

from aiokafka.errors import KafkaConnectionError

from geowatch.brokers.errors import BrokerDown, BrokerError
from geowatch.brokers.kafka.auth.login import client_options, own_connection
from geowatch.brokers.kafka.errors import translate
from geowatch.brokers.kafka.protocol.internals import ApiVersionRequest, Connection
from geowatch.brokers.kafka.protocol.metadata import Address
from geowatch.brokers.kafka.protocol.wire import KafkaRequest
from geowatch.config.kafka import KafkaSettings

Lane = Literal["control", "records", "waiting"]

# Kafka serves a connection's requests in order. Separate lanes keep a poll from waiting for a fetch.
CONNECTIONS_PER_LANE: dict[Lane, int] = {"control": 4, "records": 4, "waiting": 64}
IDLE_SECONDS = 120


class Connections:
    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings
        self._idle: dict[Address, list[Connection]] = defaultdict(list)
        self._busy: set[Connection] = set()
        self._lanes: dict[tuple[Address, Lane], asyncio.Semaphore] = {}
        self._api_keys: dict[Address, frozenset[int]] = {}
        self.closed = False
        self.requests = 0

    async def ask(self, address: Address, request: Any, lane: Lane = "control", wait: float = 0) -> Any:
        """Send a `KafkaRequest` or one of aiokafka's requests. It must be safe to send twice."""
        if (address, lane) not in self._lanes:
            self._lanes[address, lane] = asyncio.Semaphore(CONNECTIONS_PER_LANE[lane])
        try:
            async with asyncio.timeout(self._settings.timeout + wait), self._lanes[address, lane]:
                with own_connection():
                    reply = await self._ask(address, request)
            return request.parse(reply) if isinstance(request, KafkaRequest) else reply
        except Exception as error:
            failure = translate(error, self._settings, address=str(address))
        # Raise outside `except`, to drop the link to frames that held a secret.
        raise type(failure)(str(failure))

    async def supports(self, address: Address, api_key: int) -> bool:
        if address not in self._api_keys:
            await self.ask(address, ApiVersionRequest())
        return api_key in self._api_keys[address]

    async def _ask(self, address: Address, request: Any) -> Any:
        while True:
            connection = reused = self._reuse(address)
            try:
                connection = reused or await self._open(address)
                return await self._exchange(address, connection, request)
            except (KafkaConnectionError, ConnectionResetError) as error:
                # The broker may have restarted, or the login may have expired, so try a new connection.
                if reused is None and not (connection and connection.needs_new_login()):
                    raise self._disconnect_error(address, error) from None
                self._drop_idle(address)

    def _disconnect_error(self, address: Address, error: Exception) -> BrokerError:
        """Explain a closed connection. A listener that expects another protocol sends no reply."""
        self._refuse_if_closed()
        failure = translate(error, self._settings, address=str(address))
        if type(failure) is not BrokerDown:
            return failure
        keys = "security_protocol and cert_file" if self._settings.uses_tls else "security_protocol"
        return BrokerDown(
            f"Kafka at {address} closed the connection at once: if it is running, check {keys}."
        )

    def _reuse(self, address: Address) -> Connection | None:
        idle = self._idle[address]
        while idle:
            if (connection := idle.pop()).connected() and not connection.needs_new_login():
                return connection
            connection.close()
        return None

    async def _open(self, address: Address) -> Connection:
        self._refuse_if_closed()
        if self._settings.uses_tls:
            options = await asyncio.to_thread(client_options, self._settings)
        else:
            options = client_options(self._settings)
        del options["bootstrap_servers"]
        connection = Connection(
            *address, request_timeout_ms=3_600_000, max_idle_ms=IDLE_SECONDS * 1000, **options
        )
        self._busy.add(connection)
        try:
            await connection.connect()
        finally:
            self._busy.discard(connection)
        self._api_keys[address] = connection.api_keys()
        return connection

    async def _exchange(self, address: Address, connection: Connection, request: Any) -> Any:
        self._busy.add(connection)
        reusable = False
        try:
            self._refuse_if_closed()
            reusable = True  # A call that the broker does not support fails before anything is sent.
            pending = connection.send(request)
            reusable = False
            self.requests += 1
            reply = await pending
            reusable = True
            return reply
        finally:
            self._busy.discard(connection)
            if reusable and not self.closed:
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
        with own_connection():
            for address in list(self._idle):
                self._drop_idle(address)
            for connection in list(self._busy):
                connection.close()
        await asyncio.sleep(0)  # The loop closes the sockets on its next turn.
