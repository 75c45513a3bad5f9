"""Events and layers for the rules' tests."""

import json

import shapely

from geowatch.config.rules import RuleSettings
from geowatch.validation.areas.index import Areas
from geowatch.validation.checker import Checker
from geowatch.validation.reference import ReferenceChecker

ABSENT = object()


def point(*coordinates):
    return {"type": "Point", "coordinates": list(coordinates)}


def polygon(*rings):
    return {"type": "Polygon", "coordinates": [[list(position) for position in ring] for ring in rings]}


def event(**changes):
    fields = {"event_id": "e1", "ts": "2024-01-31T08:30:00Z", "crs": "EPSG:4326", "geometry": point(1, 2)}
    return json.dumps(
        {name: value for name, value in (fields | changes).items() if value is not ABSENT}
    ).encode()


def areas_of(**geometries):
    return Areas(list(geometries), list(geometries), list(geometries.values()))


def town():
    """Two adjoining districts, a park inside the first, and a slope some way off."""
    return areas_of(
        west=shapely.box(0.5, 1, 3, 4),
        east=shapely.box(3, 1, 6, 4),
        park=shapely.box(2, 3, 2.5, 3.5),
        slope=shapely.Polygon([(10, 40), (13, 41), (10, 41)]),
    )


def judge(value, areas=None, **settings):
    """One event's outcome, on which the batch path and the reference path must agree."""
    rules = RuleSettings(**settings)
    outcome = Checker(rules, areas).check([value])[0]
    assert outcome == ReferenceChecker(rules, areas).check(value)
    return outcome


def rule_of(value, areas=None, **settings):
    failure = judge(value, areas, **settings).failure
    return failure and failure.rule
