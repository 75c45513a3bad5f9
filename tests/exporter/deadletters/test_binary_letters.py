"""Views, searches, replays and repairs of Avro and Protobuf letters."""

import io
import json
import uuid

import fastavro
import pytest

from geowatch.api.deadletters import ReplayRequest
from geowatch.api.repairs import parse_repairs
from geowatch.cli.repaircommand import pass_through
from geowatch.errors import Unavailable
from tests.support.letters import contents, ended
from tests.support.registry import StubRegistry
from tests.support.schemas import Proto, avro, record

pytestmark = pytest.mark.parametrize("backend", ["kafka"], indirect=True)

RULES = {"lon_field": "lng", "lat_field": "lat", "required": ["event_id", "lng", "lat"]}
AVRO = record("Fix", event_id="string", lng="double", lat="double", seats="long")
PROTO = Proto(
    'syntax = "proto3"; message Fix { string event_id = 1; double lng = 2; double lat = 3; int32 seats = 4; }'
)


@pytest.fixture
def registry():
    with StubRegistry() as stub:
        yield stub


class Format:
    """Writes and reads one format with its own library."""

    def __init__(self, name, registry):
        self.is_avro = name != "Protobuf"
        self.prefix, self.headers = b"", []
        if name == "Protobuf":
            self.prefix = registry.add(PROTO.serialized, "PROTOBUF") + b"\0"
        elif name == "Avro":
            self.prefix = registry.add(AVRO)
        else:
            self.headers = [("__value_schema_id", registry.add(AVRO, schema_id=uuid.uuid4()))]

    def encode(self, fields):
        return self.prefix + (
            avro(AVRO, fields) if self.is_avro else PROTO["Fix"](**fields).SerializeToString()
        )

    def decode(self, value):
        assert value.startswith(self.prefix)
        payload = value.removeprefix(self.prefix)
        if self.is_avro:
            return fastavro.schemaless_reader(io.BytesIO(payload), AVRO)
        return {field.name: found for field, found in PROTO["Fix"].FromString(payload).ListFields()}


def fix(number, lng=10.5, lat=50.5):
    return {"event_id": f"e{number}", "lng": lng, "lat": lat, "seats": 7000 + number}


@pytest.mark.parametrize("name_of_format", ["Avro", "Avro with a GUID in a header", "Protobuf"])
async def test_view_search_replay_and_repair(scene, broker, registry, name_of_format):
    codec = Format(name_of_format, registry)
    events = [fix(0), fix(1, 50.5, 10.5), fix(2, lng=20.5)]
    letters = [
        scene.letter(3 * n, value=codec.encode(e), headers=codec.headers) for n, e in enumerate(events)
    ]
    await broker.write(scene.dlq, letters)
    async with scene.harness(registry=registry, **RULES) as harness:
        detail = await harness.admin.dead_letter(scene.dlq, 0, 1)
        assert (json.loads(detail.payload), detail.payload_format) == (events[1], "json")
        assert detail.encoding.startswith(name_of_format.split()[0])
        assert [letter.offset for letter in await harness.letters(text="7002")] == [2]

        assert (await harness.replay()).sent == 1
        misfit = await harness.replay(repairs=parse_repairs("set:colour=red"), dry_run=True)
        assert (misfit.skipped["unrepairable"], "colour" in misfit.unrepairable_reason) == (2, True)
        (proposal,) = (await harness.replay(dry_run=True)).proposals
        assert (await harness.replay(repairs=proposal.repairs)).repaired == 1

        results = await pass_through(harness.admin, scene.dlq, ReplayRequest(), "sed s/20.5/10.5/")
        (request,) = results.requests(ReplayRequest())
        assert (await harness.watch(await harness.admin.replay(scene.dlq, request), ended)).repaired == 1
    records = [found for _, found in await contents(broker, scene.raw)]
    assert records[0].value == letters[0].value
    assert [codec.decode(found.value) for found in records] == [fix(0), fix(1), fix(2)]
    assert all(list(found.headers[: len(codec.headers)]) == codec.headers for found in records)


async def test_a_registry_that_is_down_is_named_and_nothing_is_skipped(scene, broker, registry):
    codec = Format("Avro", registry)
    await broker.write(scene.dlq, [scene.letter(0, value=codec.encode(fix(0)))])
    registry.failure = (503, {})
    async with scene.harness(registry=registry, **RULES) as harness:
        detail = await harness.admin.dead_letter(scene.dlq, 0, 0)
        assert (detail.payload_format, "registry" in detail.decode_error) == ("hex", True)
        with pytest.raises(Unavailable, match="registry"):
            await harness.letters(text="7000")
        with pytest.raises(Unavailable, match="registry"):
            await pass_through(harness.admin, scene.dlq, ReplayRequest(), "cat")
        job = await harness.replay()
        assert (job.state, job.sent, job.skipped, "registry" in job.error) == ("failed", 0, {}, True)


async def test_a_repair_of_framed_json_keeps_every_digit_of_other_numbers(scene, broker, registry):
    prefix = registry.add("{}", "JSON")
    text = b'{"event_id":"e0","lng":%s,"lat":%s,"fare":12345678901234567.89}'
    await broker.write(scene.dlq, [scene.letter(0, value=prefix + text % (b"50.5", b"10.5"))])
    async with scene.harness(registry=registry, **RULES) as harness:
        assert (await harness.replay(repairs=parse_repairs("swap_axes"))).repaired == 1
    assert [found.value for _, found in await contents(broker, scene.raw)] == [
        prefix + text % (b"10.5", b"50.5")
    ]
