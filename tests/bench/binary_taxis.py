"""The taxi events as Avro and Protobuf, with the same fields as in JSON."""

import json
from datetime import UTC, datetime

from geowatch.brokers import ProducerRecord
from tests.support.schemas import Proto, array, avro, logical, record, varint

AVRO = record(
    "taxi.Pickup",
    event_id="string",
    ts=["null", logical("long", "timestamp-millis")],
    crs="string",
    geometry=record("taxi.Geometry", type="string", coordinates=array("double")),
)
PROTO = Proto("""
    syntax = "proto3";
    package taxi;
    import "google/protobuf/timestamp.proto";
    message Pickup {
      message Geometry { string type = 1; repeated double coordinates = 2; }
      string event_id = 1;
      google.protobuf.Timestamp ts = 2;
      string crs = 3;
      Geometry geometry = 4;
    }
""")


def fields_of(value):
    """Return a JSON event's fields with its time as an object, or None if the event is cut off."""
    try:
        fields = json.loads(value)
    except ValueError:
        return None
    return fields | {"ts": fields["ts"] and datetime.fromisoformat(fields["ts"]).replace(tzinfo=UTC)}


class _BinaryTaxis:
    """Gives the events of `Taxis` quickly. The id comes first, so the other fields are encoded only once."""

    def __init__(self, taxis, framing):
        self._keys, self._framing = taxis.keys, framing
        rows = [fields_of(taxis.event(number).value) for number in range(len(taxis.keys))]
        cut_off = self.without_id(next(filter(None, rows)))[:-5]
        self._tails = [self.without_id(fields) if fields else cut_off for fields in rows]

    def event(self, number):
        row, event_id = number % len(self._keys), b"trip-%d" % number
        value = self._framing + self.id_prefix(len(event_id)) + event_id + self._tails[row]
        return ProducerRecord(self._keys[row], value)


class AvroTaxis(_BinaryTaxis):
    def without_id(self, fields):
        return avro(AVRO, fields | {"event_id": ""})[1:]

    def id_prefix(self, length):
        return varint(2 * length)


class ProtobufTaxis(_BinaryTaxis):
    def without_id(self, fields):
        return PROTO["taxi.Pickup"](**fields | {"event_id": ""}).SerializeToString()

    def id_prefix(self, length):
        return b"\x0a" + varint(length)
