"""What the daemon and a worker tell each other, over a socket pair that only the two of them hold."""

import asyncio
import pickle
import struct
from typing import Any, Literal, NamedTuple

from exporter.validator.settings import ValidatorSettings
from exporter.validator.tally import Tally
from geowatch.brokers import BrokerSettings

State = Literal["starting", "running", "waiting", "paused", "restarting"]

_LENGTH = struct.Struct(">Q")


class Orders(NamedTuple):
    broker: BrokerSettings
    settings: ValidatorSettings
    salted_topic: str
    entity_field: str | None
    layer: bytes
    """The daemon's `Areas` or None, pickled. Workers never read the file, which may have been refused."""
    log_style: tuple[str, str] = ("info", "logfmt")
    serial: int = 0
    """Counts the daemon's orders, so that a report can say which are in force."""

    @property
    def wiring(self) -> tuple[object, ...]:
        """What a running worker cannot change."""
        own = self.settings
        topics = own.input_topic, own.output_topic, own.dlq_topic, self.salted_topic
        return *topics, own.reading_group, own.shadow, own.rekey


class Report(NamedTuple):
    state: State
    error: str | None
    tally: Tally
    """Since the last report."""
    salted_version: int | None = None
    obeyed: int | None = None


def send(writer: asyncio.StreamWriter, message: Orders | Report) -> None:
    if not writer.is_closing():
        data = pickle.dumps(message)
        writer.write(_LENGTH.pack(len(data)) + data)


async def receive(reader: asyncio.StreamReader) -> Any:
    """None once the other process is gone."""
    try:
        (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        return pickle.loads(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
