"""Holds every name that geowatch uses from outside aiokafka's public API.

Any release of aiokafka may change these. tests/brokers/kafka/test_internals.py says which one changed.
"""

import math
import time
from io import BytesIO
from typing import Any, NamedTuple, Self

from aiokafka.conn import AIOKafkaConnection
from aiokafka.errors import KafkaConnectionError, SaslAuthenticationFailed
from aiokafka.protocol.admin import (
    ApiVersionRequest,
    CreateTopicsRequest,
    DeleteTopicsRequest,
    DescribeConfigsRequest,
    ListGroupsRequest,
    SaslAuthenticateRequest,
)
from aiokafka.protocol.api import RequestHeader_v1, RequestHeader_v2, ResponseHeader_v0, ResponseHeader_v1
from aiokafka.record.default_records import DefaultRecordBatch

__all__ = [
    "ApiVersionRequest",
    "Connection",
    "CreateTopicsRequest",
    "DefaultRecordBatch",
    "DeleteTopicsRequest",
    "DescribeConfigsRequest",
    "ListGroupsRequest",
    "PreparedRequest",
    "UndecodedReply",
]

RENEW_AFTER = 0.8
"""A connection is replaced after this fraction of its login's lifetime."""


class Connection(AIOKafkaConnection):  # type: ignore[misc]
    """An aiokafka connection that knows when its login expires, and that closes without waiting."""

    _renew_at = math.inf
    _aborted = False

    def needs_new_login(self) -> bool:
        return time.monotonic() >= self._renew_at

    def api_keys(self) -> frozenset[int]:
        return frozenset(self._versions)

    def send(self, request: Any, expect_response: bool = True) -> Any:
        if self._aborted:  # aiokafka ignores a close that comes while it is still connecting.
            raise KafkaConnectionError
        reply = super().send(request, expect_response)
        return self._login_step(reply) if isinstance(request, SaslAuthenticateRequest) else reply

    async def _login_step(self, pending: Any) -> Any:
        """Check a SASL reply. aiokafka ignores the login's lifetime, and treats a refused token as valid."""
        reply = await pending
        if self._sasl_mechanism == "OAUTHBEARER" and reply.sasl_auth_bytes:
            raise SaslAuthenticationFailed
        if lifetime_ms := getattr(reply, "session_lifetime_ms", 0):
            self._renew_at = time.monotonic() + RENEW_AFTER * lifetime_ms / 1000
        return reply

    def close(self, reason: Any = None, exc: Any = None) -> Any:
        """Abort the socket. A normal close would wait for a frozen broker to accept the unsent data."""
        self._aborted = True
        if self._writer is not None:
            self._writer.transport.abort()
        return super().close(reason, exc)


class UndecodedReply(NamedTuple):
    """A response that is not decoded yet. A bad one then fails its caller, not the connection's reader."""

    data: bytes
    version: int


class PreparedRequest:
    """Wraps an encoded request in the interface that aiokafka's connection expects."""

    def __init__(self, api_key: int, version: int, flexible: bool, body: bytes) -> None:
        self.API_KEY, self.API_VERSION = api_key, version
        self._flexible, self._body = flexible, body

    @property
    def RESPONSE_TYPE(self) -> Self:
        return self

    def build_request_header(self, correlation_id: int, client_id: str) -> Any:
        return (RequestHeader_v2 if self._flexible else RequestHeader_v1)(self, correlation_id, client_id)

    def parse_response_header(self, frame: BytesIO) -> Any:
        return (ResponseHeader_v1 if self._flexible else ResponseHeader_v0).decode(frame)

    def encode(self) -> bytes:
        return self._body

    def decode(self, frame: BytesIO) -> UndecodedReply:
        return UndecodedReply(frame.read(), self.API_VERSION)
