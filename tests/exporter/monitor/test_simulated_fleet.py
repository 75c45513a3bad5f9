"""A small seeded cluster with mixed habits. `tests/bench/verdicts.py` runs 1,000 groups of the same model."""

import asyncio
import json
from dataclasses import replace

import pytest

from geowatch.api.state import CAUSES, State, StateQuery
from tests.support.machine import needs
from tests.support.simulated_fleet import GROUP_FAULTS, PARTITIONS, TOPIC_FAULTS, Fleet, wrong_alerts

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def fleet():
    return asyncio.run(Fleet(seed=0, groups=40, groups_per_topic=10).run())


def test_no_healthy_group_is_ever_critical(fleet):
    healthy = [group for group in fleet.drawn_groups if not group.fault]
    assert len(healthy) == 20
    assert [(group, group.states) for group in healthy if group.ever_critical] == []


def test_every_fault_gets_its_cause(fleet):
    faulty = [group for group in fleet.drawn_groups if group.fault]
    assert {group.fault for group in faulty} == {*GROUP_FAULTS, *TOPIC_FAULTS}
    assert [(group, group.states) for group in faulty if group.final_cause != group.fault] == []
    assert {cause for group in fleet.drawn_groups for _, _, cause, _ in group.states} <= {None, *CAUSES}


def test_the_shipped_rules_alert_for_every_fault_and_page_for_no_healthy_group(fleet, tmp_path):
    needs("promtool")
    stalled = next(group for group in fleet.drawn_groups if group.fault == "no_commits")
    healthy = fleet.drawn_groups[0]
    # Two wrong labels show that the check can fail in both directions.
    wrongly_labelled = [replace(stalled, fault=None), replace(healthy, fault="no_commits")]
    paged, silent = wrong_alerts([*fleet.drawn_groups, *wrongly_labelled], fleet.series, tmp_path)
    assert (paged, silent) == ({stalled.name}, {healthy.name})


def test_a_group_has_one_cause_series_at_a_time_and_it_names_the_place(fleet):
    for group in fleet.drawn_groups:
        series = {name: values for name, values in fleet.series.items() if f'"{group.name}"' in name}
        causes = {
            name: values for name, values in series.items() if name.startswith("spatial_consumer_cause")
        }
        times = [at for values in causes.values() for at in values]
        assert len(times) == len(set(times))
        if place := {"hot_cell": "Midtown", "bytes": "Midtown", "hot_key": "driver-7"}.get(group.fault):
            assert any(f'cause="{group.fault}"' in name and f'place="{place}"' in name for name in causes)


async def test_the_encoded_state_equals_the_models(fleet):
    snapshot = fleet.monitor.snapshot
    assert json.loads(await snapshot.encode(StateQuery(), 0)) == snapshot.state.model_dump(mode="json")


async def test_a_small_state_has_every_verdict_and_rows_for_the_chosen_and_the_worst_groups(fleet):
    healthy = fleet.drawn_groups[0].name
    query = StateQuery(max_partitions=3 * PARTITIONS, group=healthy)
    state = State.model_validate_json(await fleet.monitor.snapshot.encode(query, 0))
    groups = [group for topic in state.topics for group in topic.groups]
    detailed = {group.group: group for group in groups if group.partitions}
    assert len(groups) == 40
    assert all(group.partitions_omitted != bool(group.partitions) for group in groups)
    assert len(detailed.pop(healthy).partitions) == PARTITIONS
    assert [group.verdict for group in detailed.values()] == ["stopped", "stopped"]
