"""Runs librdkafka's mock cluster in this process. It speaks the Kafka protocol on loopback.

It keeps about 5 MB a partition, creates any topic that a client names, cannot list or describe groups, and is
reliable only with one member in a group.
"""

import ctypes
from ctypes import POINTER, c_char_p, c_int, c_int16, c_int32, c_size_t, c_void_p
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any, Self

from confluent_kafka import cimpl

from geowatch.errors import Unavailable

EVERY_BROKER = -1
_PRODUCER = 0

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "conf_new": (c_void_p,),
    "conf_set": (c_int, c_void_p, c_char_p, c_char_p, c_char_p, c_size_t),
    "new": (c_void_p, c_int, c_void_p, c_char_p, c_size_t),
    "destroy": (None, c_void_p),
    "err2str": (c_char_p, c_int),
    "mock_cluster_new": (c_void_p, c_void_p, c_int),
    "mock_cluster_destroy": (None, c_void_p),
    "mock_cluster_bootstraps": (c_char_p, c_void_p),
    "mock_group_initial_rebalance_delay_ms": (None, c_void_p, c_int32),
    "mock_topic_create": (c_int, c_void_p, c_char_p, c_int, c_int),
    "mock_topic_delete": (c_int, c_void_p, c_char_p),
    "mock_partition_set_leader": (c_int, c_void_p, c_char_p, c_int32, c_int32),
    "mock_broker_set_down": (c_int, c_void_p, c_int32),
    "mock_broker_set_up": (c_int, c_void_p, c_int32),
    "mock_broker_set_rtt": (c_int, c_void_p, c_int32, c_int),
    "mock_push_request_errors_array": (None, c_void_p, c_int16, c_size_t, POINTER(c_int)),
}


class MockRequest(IntEnum):
    """Kafka's API keys."""

    PRODUCE = 0
    FETCH = 1
    LIST_OFFSETS = 2
    METADATA = 3
    OFFSET_COMMIT = 8
    OFFSET_FETCH = 9
    FIND_COORDINATOR = 10
    JOIN_GROUP = 11
    HEARTBEAT = 12


@cache
def _library() -> ctypes.CDLL:
    """Load librdkafka through confluent-kafka's extension module, which is linked with it."""
    library = ctypes.CDLL(str(Path(cimpl.__file__)))
    for name, (result, *arguments) in _SIGNATURES.items():
        if function := getattr(library, f"rd_kafka_{name}", None):
            function.restype, function.argtypes = result, arguments
    return library


def _call(name: str, *arguments: object) -> Any:
    function = getattr(_library(), f"rd_kafka_{name}", None)
    if function is None:
        raise Unavailable(
            f"This confluent-kafka has no rd_kafka_{name}, which the embedded broker needs: "
            "upgrade it, or use a real broker with --bootstrap."
        )
    return function(*arguments)


class EmbeddedBroker:
    """A mock cluster that serves from its own thread until it is closed. Broker ids start at 1."""

    def __init__(self, brokers: int = 1) -> None:
        problem = ctypes.create_string_buffer(512)
        config = _call("conf_new")
        _call("conf_set", config, b"log_level", b"0", problem, len(problem))
        self._client = _call("new", _PRODUCER, config, problem, len(problem))
        self._cluster = self._client and _call("mock_cluster_new", self._client, brokers)
        if not self._cluster:
            self.close()
            reason = problem.value.decode(errors="replace") or "it cannot listen on loopback"
            raise Unavailable(f"The embedded broker did not start: {reason}.")
        self._control("group_initial_rebalance_delay_ms", 0)
        self.bootstrap: str = _call("mock_cluster_bootstraps", self._cluster).decode()

    def create_topic(self, name: str, partitions: int) -> None:
        self._control("topic_create", name.encode(), partitions, 1)

    def delete_topic(self, name: str) -> None:
        self._control("topic_delete", name.encode())

    def down(self, broker: int = EVERY_BROKER) -> None:
        """Drop every connection and refuse new ones; the records stay."""
        self._control("broker_set_down", broker)

    def up(self, broker: int = EVERY_BROKER) -> None:
        self._control("broker_set_up", broker)

    def delay(self, seconds: float, broker: int = EVERY_BROKER) -> None:
        """Delay every response by this many seconds."""
        self._control("broker_set_rtt", broker, round(seconds * 1000))

    def set_leader(self, topic: str, partition: int, broker: int) -> None:
        """Set a partition's leader. With -1 it has no leader."""
        self._control("partition_set_leader", topic.encode(), partition, broker)

    def fail_requests(self, request: MockRequest, *codes: int) -> None:
        """Answer the next requests of one kind with these Kafka error codes, one each."""
        self._control("push_request_errors_array", request, len(codes), (c_int * len(codes))(*codes))

    def close(self) -> None:
        cluster, client = self._cluster, self._client
        self._cluster = self._client = None
        if cluster:
            _call("mock_cluster_destroy", cluster)
        if client:
            _call("destroy", client)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _control(self, name: str, *arguments: object) -> None:
        if not self._cluster:
            raise Unavailable("The embedded broker is closed.")
        if code := _call(f"mock_{name}", self._cluster, *arguments):
            raise Unavailable(f"The embedded broker refused {name}: {_call('err2str', code).decode()}.")
