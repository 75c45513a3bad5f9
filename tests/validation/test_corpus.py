"""The public GeoJSON examples get their authors' labels, but for the departures that the manual lists."""

import csv
import json
from pathlib import Path

from tests.support.machine import ROOT, data
from tests.validation.samples import event, rule_of

FIT_THOUGH_LABELLED_INVALID = {"invalid_exterior_not_ccw", "invalid_interior_not_cw"}
EMPTY_THOUGH_LABELLED_VALID = {
    "valid_feature_null_geometry",
    "valid_geometry_geometrycollection_empty_geometries",
    "empty-polygon",
    "null-geometry",
}
PROBLEMATIC = {
    "problematic_crs_defined": "STR_RANGE_001",
    "problematic_feature_null_geometry": "STR_GEOM_002",
    "problematic_inner_and_exterior_ring_intersect": "STR_GEOM_003",
    "problematic_outside_lat_lon_boundaries": "STR_RANGE_001",
    "problematic_self_intersection_large": "STR_GEOM_003",
    "problematic_self_intersection_small": "STR_GEOM_003",
    "problematic_zero_length_linestring": "STR_GEOM_003",
}


def verdict(document):
    """The first rule to fail. A collection of features is taken as one event for each."""
    whole = document.get("type") == "FeatureCollection" and isinstance(document.get("features"), list)
    rules = (rule_of(event(geometry=part)) for part in (document["features"] if whole else [document]))
    return next(filter(None, rules), None)


def test_every_file_gets_its_label():
    rows = list(csv.DictReader(data("geojson/manifest.csv").read_text().splitlines()))
    assert len(rows) > 100
    wrong = {}
    for row in rows:
        name, rule = Path(row["file"]).stem, verdict(json.loads(data(f"geojson/{row['file']}").read_text()))
        if row["expected"] == "invalid":
            right = (rule is None) == (name in FIT_THOUGH_LABELLED_INVALID)
        elif row["expected"] == "valid":
            right = rule == ("STR_GEOM_002" if name in EMPTY_THOUGH_LABELLED_VALID else None)
        else:
            right = rule == PROBLEMATIC.get(name)
        if not right:
            wrong[row["file"]] = rule
    assert not wrong


def test_the_manual_gives_the_reason_for_each_departure():
    manual = (ROOT / "docs/validation.md").read_text()
    assert not [
        name for name in FIT_THOUGH_LABELLED_INVALID | EMPTY_THOUGH_LABELLED_VALID if name not in manual
    ]
