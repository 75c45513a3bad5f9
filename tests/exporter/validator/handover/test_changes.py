"""Which cells a change holds, which partitions it waits for, and the pace of the release."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from exporter.validator.handover.pacing import LAG_SECONDS, Pacer, ReadRate, ReleaseInputs, rooms
from exporter.validator.handover.policy import HandoverPolicy
from exporter.validator.handover.protocol import Awaited, Marker, Version
from exporter.validator.handover.status import partition_states
from exporter.validator.handover.versions import changed_cells, ordered_cells, version_of
from exporter.validator.worker.output import OutputTopic
from exporter.validator.worker.rekey import Routes
from exporter.validator.worker.versions import RouteChange
from geowatch.api.handover import Handover
from geowatch.config.daemon import Config
from geowatch.keys.spelling import spell
from geowatch.routing import Entry, SaltedSet
from tests.support.salting import CELL, OTHER_CELL


def salted(version, handover=None, partitioner=None, **salts):
    cells = {"first": CELL, "second": OTHER_CELL}
    entries = [
        Entry(topic="out", cell=cells[name], by="entity", salts=own, partitioner=partitioner)
        for name, own in salts.items()
    ]
    return SaltedSet(topic="out", version=version, entries=entries, handover=handover)


def test_only_a_new_route_counts_as_a_change():
    old = salted(1, first=[1], second=[2])
    noted = old.model_copy(update={"entries": tuple(e.model_copy(update={"why": "x"}) for e in old.entries)})
    assert changed_cells(old, noted) == set()
    assert version_of(noted) == version_of(old)
    assert changed_cells(old, salted(2, first=[1])) == {OTHER_CELL}
    assert changed_cells(old, salted(2, partitioner="crc32", first=[1], second=[2])) == {CELL, OTHER_CELL}


def test_the_last_version_that_changed_a_cell_decides_whether_it_is_ordered():
    old, ordered = salted(0), salted(1, "ordered", first=[1])
    assert ordered_cells(old, salted(2, "immediate", first=[1], second=[2]), [ordered], "immediate") == {CELL}
    assert ordered_cells(old, salted(2, "immediate", first=[3]), [ordered], "ordered") == set()
    assert ordered_cells(old, salted(1, first=[1]), [], "ordered") == {CELL}
    assert ordered_cells(old, salted(2, "ordered"), [ordered], "ordered") == set()


@given(
    salts=st.none() | st.lists(st.integers(0, 99), min_size=1, max_size=3),
    spelling=st.sampled_from(["plain", "upper", "decimal", "bytes"]),
    prefix=st.sampled_from(["", "v2:"]),
    suffix=st.sampled_from([b"", b":3"]),
    mirrors=st.booleans(),
)
def test_a_held_event_waits_for_every_partition_that_it_may_have_gone_to(
    salts, spelling, prefix, suffix, mirrors
):
    output, key = OutputTopic("out", tuple(range(24)), mirrors), spell(CELL, spelling, prefix) + suffix
    old = salted(1, first=salts) if salts else salted(1)
    change = RouteChange(Routes(old, output.partitions), frozenset([CELL]), output, by_position=False)
    assert change.first_changed([None, OTHER_CELL.encode(), key]) == 2
    route = Routes(old, output.partitions)[key]
    used = {partition for _, partition in route.choices} if route else {output.partition(5, key)}
    assert used <= change.leaves(5)
    if mirrors and not prefix:
        assert used == change.leaves(5)


def release(held, arrivals, capacities, commit_every):
    """Release to two partitions in equal shares. Return the seconds taken, and the worst wait there."""
    pacer, rates = Pacer(0, 0), [ReadRate(), ReadRate()]
    input_end, written, read, committed = held, 0, [0, 0], [0, 0]
    now = worst = 0
    while not pacer.is_finished(now, timeout=300):
        assert now < 1000
        count = min(pacer.allowance, input_end - written)
        pacer.spend(number % 2 for number in range(written, written + count))
        pacer.update(None, now)
        written += count
        ends = [written - written // 2, written // 2]
        now, input_end = now + 0.5, input_end + arrivals // 2
        for number, capacity in enumerate(capacities):
            worst = max(worst, (ends[number] - read[number]) / capacity if capacity else math.inf)
            read[number] = min(ends[number], read[number] + capacity // 2)
            if now % commit_every == 0:
                committed[number] = read[number]
            rates[number].record(now, committed[number])
        room = rooms(dict(enumerate(rates)), dict(enumerate(ends)), now)
        pacer.update(ReleaseInputs(now, room, {0: input_end}, {0: input_end - written}), now)
    return now, worst


@pytest.mark.parametrize("commit_every", [0.5, 5])
def test_the_release_goes_at_the_pace_of_the_slowest_destination(commit_every):
    seconds, worst = release(200_000, arrivals=1000, capacities=[1500, 5000], commit_every=commit_every)
    assert seconds < 1.25 * 200_000 / (2 * 1500 - 1000)
    # Without pacing, the slow partition would be 67 s behind.
    assert worst <= LAG_SECONDS * 5000 / 1500 + commit_every


def test_a_consumer_that_stops_ends_the_pacing_at_the_timeout():
    seconds, _ = release(200_000, arrivals=0, capacities=[0, 5000], commit_every=0.5)
    assert 300 < seconds < 310


@pytest.mark.parametrize(
    ("stream", "mode"),
    [
        ({}, "immediate"),
        ({"entity_field": "bus"}, "ordered"),
        ({"require": "cell"}, "ordered"),
        ({"entity_field": "bus", "handover": "immediate"}, "immediate"),
    ],
)
def test_the_handover_is_ordered_where_the_settings_ask_for_order(stream, mode):
    validator = {"input_topic": "in", "output_topic": "out", "dlq_topic": "dlq", "rekey": True}
    streams = [{"topic": "out", "exclude_groups": ["test-.*"], **stream}]
    policy = HandoverPolicy.of(
        Config.model_validate({"kafka": {"bootstrap": "b:1"}, "validator": validator, "streams": streams})
    )
    assert (policy.mode, policy.protects("dispatch"), policy.protects("test-1")) == (mode, True, False)


def test_the_status_names_what_is_held_and_excuses_no_hold_that_is_overdue():
    newest, old = salted(2, first=[1]), Version(1, 0)
    held = Marker(old, version_of(newest), holding=True, since=100, awaited=Awaited("dispatch", 4))
    markers = {0: Marker(version_of(newest)), 1: Marker(old), 4: held}

    def status(now):
        return Handover(
            version=2, timeout_seconds=60, partitions=partition_states(markers, newest, {4: 1200}, now)
        )

    assert [(state.partition, state.phase) for state in status(112).partitions] == [
        (1, "waiting"),
        (4, "holding"),
    ]
    assert status(112).summary == (
        "The handover holds 1,200 records on input partition 4, and has waited 12 s for dispatch."
    )
    assert (status(112).delayed, status(112).awaited_groups) == ((4,), ("dispatch",))
    assert status(500).delayed == ()
