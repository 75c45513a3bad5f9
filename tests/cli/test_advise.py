import json
import random
import statistics
from collections import Counter

import pytest

from geowatch.keys.partitioners import crc32_partition
from geowatch.routing import Router
from tests.support.exporter import geowatch


@pytest.fixture(scope="module")
def rides(tmp_path_factory):
    """Half the events are at one corner, and the rest all over town."""
    chance = random.Random(3)
    spreads = [0.00001, 0.2] * 1000
    points = [(40.7581 + chance.gauss(0, spread), -73.9851 + chance.gauss(0, spread)) for spread in spreads]
    rows = [
        f"2030-01-01T{n // 100:02}:00:00Z,{lon},{lat},bus-{n % 500}" for n, (lat, lon) in enumerate(points)
    ]
    file = tmp_path_factory.mktemp("advise") / "rides.csv"
    file.write_text("\n".join(["ts,lon,lat,entity_id", *rows, "2030-01-01T00:00:00Z,,,bus-1"]))
    return file, points


def test_each_grids_figures_are_those_of_routing_every_event(rides):
    file, points = rides
    done = geowatch("advise", file, "--json", "--partitions", 6, "--grow-to", 12, "--partitioner", "crc32")
    report = json.loads(done.stdout)
    assert (report["events"], report["skipped"]) == (2000, 1)
    assert "line 2002" in done.stderr
    grids = [score for score in report["strategies"] if score["size"] is not None]
    assert {score["strategy"] for score in grids} == {"h3", "geohash", "s2", "quadkey"}
    for score in grids:
        router = Router(score["size"], grid=score["strategy"])
        keys = [router.key(*point) for point in points]
        counts = Counter(crc32_partition(key, 6) for key in keys)
        loads = [counts[number] for number in range(6)]
        moved = [crc32_partition(key, 12) >= 6 for key in set(keys)]
        figures = score["cv"], score["peak"], score["moved_share"]
        mean = len(points) / 6
        assert figures == pytest.approx(
            (statistics.pstdev(loads) / mean, max(loads) / mean, statistics.mean(moved))
        )
    others = {score["strategy"]: score["keys"] for score in report["strategies"] if score["size"] is None}
    assert others.items() >= {"entity": 500, "entity + window": 2000, "round robin": None}.items()
    assert "No cell size spreads" in report["advice"]
    assert "key by entity" in report["advice"]


def test_regions_come_from_a_layer(rides, tmp_path):
    square = {"type": "Polygon", "coordinates": [[[-74, 40], [-73, 40], [-73, 41], [-74, 41], [-74, 40]]]}
    feature = {"type": "Feature", "properties": {"name": "east"}, "geometry": square}
    (tmp_path / "areas.geojson").write_text(json.dumps({"type": "FeatureCollection", "features": [feature]}))
    table = geowatch("advise", rides[0], "--areas", tmp_path / "areas.geojson", "--area-id", "name").stdout
    [region] = [line.split() for line in table.splitlines() if line.startswith("region")]
    assert (region[1], region[-1]) == ("2", "area")


def test_a_file_without_events_is_refused(tmp_path):
    (tmp_path / "none.csv").write_text("ts,lon,lat\n")
    done = geowatch("advise", tmp_path / "none.csv")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
