"""Tests that a replay finds the exceeded limit in the reasons that the Checker really writes."""

import json

import pytest

from geowatch.brokers import Record
from geowatch.config.rules import LIMIT, RuleSettings
from geowatch.deadletters import writing
from geowatch.deadletters.reading import exceeded_setting, explain
from geowatch.validation.checker import Checker
from tests.support.letters import OUTSIDE, event

LINE = {"type": "LineString", "coordinates": [[10, 50], [11, 51], [12, 50]]}
NESTED_WKT = "GEOMETRYCOLLECTION(" * 6 + "POINT(10 50)" + ")" * 6
ZIGZAG = {"type": "LineString", "coordinates": [[179 * (-1) ** step, step / 1000] for step in range(5000)]}


def setting_in_letter(rule, reason):
    letter = writing.letter(Record(0, None, None, b""), writing.SourcePosition("raw", 0, "0"), rule, reason)
    return exceeded_setting(explain(letter.headers))


@pytest.mark.parametrize(
    ("setting", "limit", "value"),
    [
        ("max_bytes", 64, event(0)),
        ("max_depth", 4, event(0, extra=json.loads("[" * 6 + "]" * 6))),
        ("max_depth", 4, event(0, geometry=NESTED_WKT)),
        ("max_vertices", 2, event(0, geometry=LINE)),
    ],
    ids=["bytes", "JSON depth", "WKT depth", "vertices"],
)
def test_a_letter_names_the_setting_that_its_event_exceeded(setting, limit, value):
    [failure] = Checker(RuleSettings(**{setting: limit})).check([value]).failures
    assert setting_in_letter(failure.rule, failure.reason) == setting


def test_a_fixed_limit_names_no_setting():
    [failure] = Checker(RuleSettings()).check([event(0, geometry=ZIGZAG)]).failures
    assert (failure.rule, setting_in_letter(failure.rule, failure.reason)) == (LIMIT, None)


def test_only_the_limit_rule_names_a_setting():
    stored_reason = "the event is past the limit of 64 bytes (max_bytes)"
    assert [setting_in_letter(rule, stored_reason) for rule in (LIMIT, OUTSIDE)] == ["max_bytes", None]
