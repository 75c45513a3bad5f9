"""The made-up city, without a broker."""

import json
from collections import Counter
from itertools import islice

from geowatch.config.rules import RULES, RuleSettings
from geowatch.demo import city
from geowatch.demo.broker import PARTITIONS
from geowatch.demo.consumers import HEADROOM
from geowatch.keys.partitioners import murmur2
from geowatch.routing import Router
from geowatch.validation.checker import Checker
from geowatch.validation.layers import load_areas
from tests.validation.samples import town


def failed_rules(events, areas):
    return Counter(
        f.rule for f in Checker(RuleSettings(), areas).check([e.value for e in events]).failures if f
    )


def test_the_city_is_skewed_and_a_few_of_its_events_break_each_rule(tmp_path):
    (tmp_path / "city.geojson").write_text(json.dumps(city.districts_layer()))
    events = list(islice(city.traffic(), 15_000))
    failed = failed_rules(events, load_areas(tmp_path / "city.geojson", city.AREA_ID))
    assert set(failed) == {rule for rule in RULES if RuleSettings().mode(rule) == "reject"}
    assert 0.02 < failed.total() / len(events) < 0.05
    router = Router(7)
    loads = Counter((murmur2(router.key(e.lat, e.lon)) & 0x7FFFFFFF) % PARTITIONS for e in events)
    assert max(loads.values()) > 2 * HEADROOM * len(events) / PARTITIONS


def test_the_fleet_moves_into_a_users_areas():
    events = list(islice(city.traffic(city.districts_in(town())), 2000))
    assert failed_rules(events, town()).total() < 0.05 * len(events)


def test_the_crowd_moves_through_three_places_and_comes_back():
    events, router = city.traffic(crowd_moves_after=2000), Router(7)
    hottest = [
        Counter(router.cell(event.lat, event.lon) for event in islice(events, 2000)).most_common(1)[0][0]
        for _ in range(4)
    ]
    assert len(set(hottest)) == 3
    assert hottest[0] == hottest[3]
