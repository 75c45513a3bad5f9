"""Replays that repair their events, the repairs that a dry run proposes, and dismissals."""

import json

import h3
import msgspec
import pytest

from exporter.deadletters.repair import proposals
from geowatch.api.deadletters import DismissRequest, ReplayRequest
from geowatch.api.repairs import parse_repairs, repairs_text
from geowatch.brokers import ProducerRecord
from geowatch.errors import BadInput, Forbidden
from geowatch.keys.partitioners import murmur2_partition
from tests.support.letters import connect_headers, contents, delivered, ended, event, swapped, wait_for_job

on_one_broker = pytest.mark.parametrize("backend", ["redis"], indirect=True)
SWAP = parse_repairs("swap_axes")
HERE = {"type": "Point", "coordinates": [10.5, 50.5]}


def changed(number, without=(), **fields):
    whole = json.loads(event(number, **fields))
    return json.dumps({name: value for name, value in whole.items() if name not in without}).encode()


def counter(harness, name):
    return sum(s.value for family in harness.service.metrics() for s in family.samples if s.name == name)


async def test_the_proposed_repair_delivers_each_event_once_and_marks_it(scene, broker):
    exact = swapped(0)[:-1] + b', "fare": 0.12345678901234567890, "trip": 123456789012345678901234567890}'
    values = [exact, *map(swapped, range(1, 6)), event(6), event(7, lon=20), b"not JSON"]
    await broker.write(scene.dlq, [scene.letter(3 * n, value=value) for n, value in enumerate(values)])
    async with scene.harness() as harness:
        (proposal,) = (await harness.replay(dry_run=True)).proposals
        assert (proposal.repairs, proposal.rescued, proposal.estimated) == (SWAP, 6, False)

        dry = await harness.replay(dry_run=True, repairs=SWAP)
        assert [(change.path, change.before, change.after) for change in dry.example.changes] == [
            ("geometry.coordinates", "[50.5,10.5]", "[10.5,50.5]")
        ]
        assert json.loads(dry.example.after)["geometry"] == HERE
        assert await contents(broker, scene.raw) == []

        for job in (dry, await harness.replay(repairs=SWAP)):
            assert (job.sent, job.repaired, job.skipped) == (7, 6, {"still_failing": 1, "unrepairable": 1})
            assert "not JSON" in job.unrepairable_reason
        assert (await harness.replay(repairs=SWAP)).sent == 0
        assert counter(harness, "spatial_dead_letter_repaired_total") == 6

    records = [record for _, record in await contents(broker, scene.raw)]
    assert [json.loads(record.value)["geometry"] for record in records] == [HERE] * 7
    assert [dict(record.headers).get("repaired_by") for record in records] == [b"swap_axes"] * 6 + [None]
    assert records[0].value.endswith(b'"fare":0.12345678901234567890,"trip":123456789012345678901234567890}')
    assert records[6].value == event(6)
    (entry,) = [
        json.loads(r.value) for _, r in await contents(broker, scene.ledger) if r.key.startswith(b"sent")
    ]
    assert (entry["repairs"], entry["repaired"]) == (
        [{"op": "swap_axes"}],
        dict.fromkeys("012345", "swap_axes"),
    )


METRES = {"type": "Point", "coordinates": [1168854.65, 6533321.57]}
FAULTS = {
    "rename:timestamp=ts": lambda n: changed(n, ["ts"], timestamp=1_767_225_600),
    "rename:eventId=event_id rename:location=geometry": lambda n: changed(
        n, ["event_id", "geometry"], eventId=f"e{n}", location=HERE
    ),
    "default:crs=EPSG:4326 swap_axes": lambda n: changed(n, ["crs"], geometry="POINT (50.5 10.5)"),
    "reproject:EPSG:25832": lambda n: changed(n, crs="EPSG:25832", geometry="POINT (606375 5595308)"),
    "reproject:EPSG:3857": lambda n: changed(n, geometry=METRES),
}


@on_one_broker
async def test_each_usual_fault_gets_its_repair_the_most_useful_first(scene, broker):
    letters = []
    for count, fault in zip(range(len(FAULTS), 0, -1), FAULTS.values(), strict=True):
        numbers = range(len(letters), len(letters) + count)
        letters += [scene.letter(number, value=fault(number)) for number in numbers]
    hopeless = scene.letter(99, value=changed(99, ["event_id"], vehicle_id="bus-1"))
    await broker.write(scene.dlq, [*letters, hopeless])
    async with scene.harness() as harness:
        for count, expected in zip(range(len(FAULTS), 0, -1), FAULTS, strict=True):
            best = (await harness.replay(dry_run=True)).proposals[0]
            assert (repairs_text(best.repairs), best.rescued) == (expected, count)
            assert (await harness.replay(repairs=best.repairs)).repaired == count
        assert (await harness.replay(dry_run=True)).proposals == []
    assert sorted(await delivered(broker, scene.raw)) == list(range(len(letters)))


@on_one_broker
async def test_a_proposal_from_a_sample_says_so(scene, broker, monkeypatch):
    monkeypatch.setattr(proposals, "SAMPLE_LETTERS", 40)
    letters = [scene.letter(3 * n, value=swapped(n) if n >= 100 else event(n, lon=20)) for n in range(200)]
    await broker.write(scene.dlq, letters)
    async with scene.harness() as harness:
        (proposal,) = (await harness.replay(dry_run=True)).proposals
    assert (proposal.estimated, 70 < proposal.rescued < 130) == (True, True)


@on_one_broker
async def test_a_key_made_from_the_wrong_position_is_made_again(scene, broker):
    right, wrong = (h3.latlng_to_cell(*position, 7).encode() for position in ((50.5, 10.5), (10.5, 50.5)))
    source = (murmur2_partition(right, 3) + 1) % 3
    keys = [wrong, right, b"bus-1"]
    await broker.write(
        scene.dlq, [scene.letter(source + 3 * n, value=swapped(n), key=k) for n, k in enumerate(keys)]
    )
    async with scene.harness() as harness:
        await harness.replay(repairs=SWAP)
    found = {json.loads(r.value)["event_id"]: (p, r.key) for p, r in await contents(broker, scene.raw)}
    assert found == {
        "e0": (murmur2_partition(right, 3), right),
        "e1": (source, right),
        "e2": (source, b"bus-1"),
    }


@on_one_broker
async def test_only_letters_that_may_be_read_are_repaired(scene, broker):
    letters = [
        scene.letter(0, "STR_WORKER_001", swapped(0)),
        scene.letter(3, "STR_OUTPUT_001", event(3)),
        ProducerRecord(b"k", swapped(6), connect_headers(scene.raw), partition=0),
    ]
    await broker.write(scene.dlq, letters)
    async with scene.harness() as harness:
        assert (await harness.replay(dry_run=True)).proposals == []
        job = await harness.replay(repairs=SWAP, include_failing=True)
    assert (job.sent, job.repaired, job.skipped) == (2, 1, {"unrepairable": 1})
    assert [json.loads(record.value)["geometry"] for _, record in await contents(broker, scene.raw)] == [
        HERE
    ] * 2


@on_one_broker
async def test_content_needs_the_payloads_scope(scene, broker):
    await broker.write(scene.dlq, [scene.letter(0, value=swapped(0))])
    async with scene.harness() as harness:
        assert (await harness.replay(dry_run=True, repairs=SWAP)).example
        own = await harness.operator.replay(scene.dlq, ReplayRequest(dry_run=True, repairs=SWAP))
        own = await wait_for_job(harness.operator, own, ended)
        listed = (await harness.viewer.replays(scene.dlq)).jobs
        assert [(job.repaired, job.example) for job in (own, *listed)] == [(1, None)] * 3
        with pytest.raises(Forbidden, match="payloads"):
            await harness.operator.replay(scene.dlq, ReplayRequest(repairs=parse_repairs("set:crs=4326")))
        with pytest.raises(BadInput, match="unknown"):
            await harness.replay(repairs=parse_repairs("reproject:EPSG:999999"))


async def test_dismissed_letters_keep_their_reason_and_are_sent_only_by_force(scene, broker):
    async def dismiss(**fields):
        return await harness.watch(await harness.admin.dismiss(scene.dlq, DismissRequest(**fields)), ended)

    await broker.write(scene.dlq, [scene.letter(n, key=b"test" if n < 4 else b"real") for n in range(6)])
    async with scene.harness() as harness:
        assert (await dismiss(key="test", why="a drill", dry_run=True)).dismissed == 4
        assert not any(letter.dismissed for letter in await harness.letters())
        assert (await dismiss(key="test", why="a drill")).summary == "Dismissed 4 of 4 letters."
        assert counter(harness, "spatial_dead_letter_dismissed_total") == 4
        with pytest.raises(Forbidden):
            await harness.viewer.dismiss(scene.dlq, DismissRequest(why="no right"))
    async with scene.harness() as harness:
        marks = [letter.dismissed for letter in await harness.letters(key="test")]
        assert [(mark.who, mark.why) for mark in marks] == [("admin", "a drill")] * 4
        assert (await harness.replay()).skipped == {"dismissed": 4}
        assert (await dismiss(why="again")).skipped == {"dismissed": 4, "already_replayed": 2}
        assert (await harness.replay(key="test", force=True)).sent == 4
    assert sorted(await delivered(broker, scene.raw)) == list(range(6))


class ReleasedSent(msgspec.Struct, tag_field="kind", tag="sent"):
    """A `sent` record as the first release declares it."""

    format: int
    job: str
    topic: str
    partition: int
    end: int | str
    at_ms: int
    who: str
    letters: list[tuple[str, int, str, str]]


@on_one_broker
async def test_the_first_release_can_read_the_new_ledger(scene, broker):
    """It stops at a higher format, ignores an unknown kind, and must find the repaired letters."""
    await broker.write(scene.dlq, [scene.letter(0, value=swapped(0)), scene.letter(3, value=b"junk")])
    async with scene.harness() as harness:
        await harness.replay(repairs=SWAP)
        await harness.watch(await harness.admin.dismiss(scene.dlq, DismissRequest(why="junk")), ended)
    values = {r.key.partition(b"/")[0]: r.value for _, r in await contents(broker, scene.ledger) if r.value}
    assert {kind: json.loads(value)["format"] for kind, value in values.items()} == dict.fromkeys(
        [b"claim", b"sent", b"dismissed"], 1
    )
    assert msgspec.json.decode(values[b"sent"], type=ReleasedSent).letters[0][:3] == (scene.raw, 0, "0")


@on_one_broker
async def test_an_event_that_still_fails_is_sent_without_the_move(scene, broker):
    value = changed(0, without=["event_id"], geometry=HERE)
    await broker.write(scene.dlq, [scene.letter(0, value=value)])
    async with scene.harness() as harness:
        assert (await harness.replay(repairs=SWAP, include_failing=True)).sent == 1
    assert [record.value for _, record in await contents(broker, scene.raw)] == [value]
