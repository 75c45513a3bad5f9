"""Which cell a key names, and when keys only look like cells."""

import random
import uuid

import h3
import pytest
from hypothesis import given
from hypothesis import strategies as st

from geowatch.analysis.attribution.sample import SampledRecord
from geowatch.keys.partitioners import murmur2_partition
from geowatch.keys.spelling import read_key, spell
from geowatch.spatial.grids import GRIDS
from tests.support.traffic import attributed, city, city_cells, routed

CELL = "872a100d2ffffff"
NUMBER = int(CELL, 16)
SPELLINGS = [CELL.encode(), CELL.upper().encode(), b"%d" % NUMBER, NUMBER.to_bytes(8)]
OTHER_GRIDS = [("geohash", 5), ("geohash", 7), ("s2", 12), ("s2", 13), ("quadkey", 14)]


def keyed(keys, points=None):
    return [
        (murmur2_partition(key, 12), SampledRecord(key, points and points[n])) for n, key in enumerate(keys)
    ]


@pytest.mark.parametrize("body", SPELLINGS)
@pytest.mark.parametrize("prefix", ["", "v2:"])
def test_every_spelling_names_the_cell(body, prefix):
    bare = read_key(prefix.encode() + body, "h3")
    assert (bare.cell, bare.size, bare.prefix, bare.salt) == (CELL, 7, prefix, None)
    assert spell(CELL, bare.spelling, prefix) == prefix.encode() + body
    for separator in ":#":
        salted = read_key(prefix.encode() + body + f"{separator}17".encode(), "h3")
        assert (salted.cell, salted.separator, salted.salt) == (CELL, separator, 17)


@pytest.mark.parametrize(
    "key", [None, b"", b"882a100d6ffffff", b"872a100d2ffffff:", b"872a100d2ffffff:x", b"12345678", b"9" * 18]
)
def test_lookalikes_name_no_cell(key):
    assert read_key(key, "h3") is None


@given(st.binary(max_size=24) | st.from_regex(rb"[0-9a-f]{1,18}([:#][0-9]+)?"), st.sampled_from(list(GRIDS)))
def test_any_bytes_give_a_cell_with_a_centre_or_nothing(key, grid):
    if read := read_key(key, grid):
        lat, lon = GRIDS[grid].centre(read.cell)
        assert abs(lat) <= 90 and abs(lon) <= 180


def test_spellings_of_one_cell_are_pooled_and_hashed_as_sent():
    traffic = attributed(keyed([*SPELLINGS, CELL.encode() + b"#3"] * 100))
    assert traffic.cells == [CELL]
    assert traffic.mix == {"murmur2": 1}
    assert traffic.salted_rate[0] / traffic.rate(CELL) == pytest.approx(0.2)


def test_a_cell_that_was_never_seen_is_spelt_as_the_others_are():
    traffic = attributed(keyed([b"v3:%d" % int(cell, 16) for cell in city_cells()[1:50]]))
    assert traffic.bare_key(city_cells()[0]) == b"v3:%d" % int(city_cells()[0], 16)


@pytest.mark.parametrize(("grid", "size"), OTHER_GRIDS)
@pytest.mark.parametrize("positions", [True, False])
def test_other_grids_are_detected(grid, size, positions):
    records = routed(city(1500, [0.3]), resolution=size, grid=grid)
    traffic = attributed(records if positions else [(n, SampledRecord(seen.key)) for n, seen in records])
    assert (traffic.source, traffic.grid, traffic.size) == ("key", grid, size)


IDS = {
    "bus": lambda chance: f"bus{chance.randrange(100, 999)}",
    "small": lambda chance: str(chance.randrange(40)),
    "few": lambda chance: chance.choice(["1", "2", "3", "10", "11", "12"]),
    "odd": lambda chance: str(chance.randrange(10001, 99999, 2)),
    "serial": lambda chance: str(10_000_000 + chance.randrange(400)),
    "binary": lambda chance: f"{chance.randrange(256):08b}",
    "hex": lambda chance: f"be{chance.getrandbits(24):06x}",
    "token": lambda chance: "".join(chance.choices("0123456789bcdefghjkmnpqrstuvwxyz", k=7)),
    "words": lambda chance: chance.choice(["west", "green", "trucks", "buses", "vendor"]),
    "uuid": lambda chance: str(uuid.UUID(int=chance.getrandbits(128))),
}


@pytest.mark.parametrize("kind", IDS)
@pytest.mark.parametrize("positions", [True, False])
def test_plain_ids_are_not_taken_for_cells(kind, positions):
    chance = random.Random(1)
    points = [event[:2] for event in city(600, [0.5])] if positions else None
    traffic = attributed(keyed([IDS[kind](chance).encode() for _ in range(600)], points))
    assert traffic.source == ("payload" if positions else None)
    assert traffic.by_key is not None
    if positions:
        assert traffic.cells[traffic.by_cell.busiest(1)[0]] == city_cells()[0]


def test_the_grid_can_be_given_or_denied():
    few = keyed([b"dr5ru", b"dr5rv"] * 10)
    assert attributed(few).source is None
    assert attributed(few, grid="geohash").cells == ["dr5ru", "dr5rv"]
    assert attributed(keyed([CELL.encode()] * 10), grid="none").source is None


def test_null_keys_count_for_no_cell_and_do_not_hide_the_grid():
    records = keyed([CELL.encode()] * 100) + [
        (n % 12, SampledRecord(None, h3.cell_to_latlng(CELL))) for n in range(300)
    ]
    traffic = attributed(records)
    assert (traffic.source, traffic.mix) == ("key", {"murmur2": 1})
    assert traffic.rate(CELL) / traffic.sample.rates.sum() == pytest.approx(0.25)


def test_long_keys_are_cut_short_and_kept_apart():
    traffic = attributed(keyed([b"k" * 5000 + end for end in (b"1", b"2")]))
    assert len(traffic.sample.keys) == 2
    assert max(map(len, traffic.sample.keys)) < 120
