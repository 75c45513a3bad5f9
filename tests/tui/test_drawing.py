"""The pure drawing functions."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from geowatch.api.cells import Cell
from geowatch.spatial.grids import GRIDS
from geowatch.tui.draw.cellmap import CellMap
from geowatch.tui.draw.charts import bar, partition_chart, sparkline
from geowatch.tui.draw.figures import percent
from geowatch.tui.draw.history import draw_history
from geowatch.tui.draw.lines import Span, elide_middle, fit, plain, width_of, wrap
from geowatch.tui.draw.viewport import fit_viewport
from tests.tui import incident

texts = st.lists(st.sampled_from([*"ab 東\x1b\n[", "e\u0301"]), max_size=40).map("".join)


@given(st.lists(texts, max_size=4), st.integers(0, 50))
def test_a_fitted_line_is_exactly_as_wide_as_asked(parts, width):
    assert width_of(fit([Span(part) for part in parts], width)) == width


@given(texts, st.integers(2, 30))
def test_wrapping_loses_nothing_and_overruns_nothing(text, width):
    lines = wrap(text, width)
    assert all(width_of(line) <= width for line in lines)
    assert "".join(map(plain, lines)).replace(" ", "") == Span(text).text.replace(" ", "")


def test_bars_distinguish_small_values_from_zero_and_show_the_threshold():
    assert [plain(bar(value, 100, 4)) for value in (0, 0.01, 50, 900)] == ["    ", "▪   ", "■■  ", "■■■■"]
    assert plain(bar(100, 100, 4, limit=50)) == "■■┊■"


def test_charts_distinguish_unknown_from_zero():
    assert plain(sparkline([None, 0, 1, 100], 4)) == "·_▁▆"


def test_shares_are_not_rounded_to_none_or_all():
    assert [percent(share) for share in (0, 0.0001, 0.05, 0.998, 1)] == [
        "0%",
        "<0.1%",
        "5.0%",
        "99.8%",
        "100%",
    ]


@pytest.mark.parametrize("hot", [0, 333, 998, 999])
def test_one_hot_partition_of_a_thousand_shows(hot):
    rates = [100 if n == hot else 1 for n in range(1000)]
    assert plain(partition_chart(rates, 100, 50, 6, lambda _: "calm")[0]).count("█") == 1


def test_an_outage_is_a_gap_in_the_history():
    lag, rate, _ = map(plain, draw_history(incident.history(), "a new group", 71, 3))
    assert "····" in rate and rate.count("·") < 8
    assert set(lag[5:].split()) == {"·" * 60, "?"}


def cell_at(scheme, size, lat, lon, rate, place):
    name = GRIDS[scheme].cell(lat, lon, size)
    lat, lon = GRIDS[scheme].centre(name)
    return Cell(cell=name, rate=rate, share=0.1, lat=lat, lon=lon, place=place, partitions=[])


def drawn(cells, scheme):
    shaded = CellMap(cells, scheme, fit_viewport(cells, scheme, 60, 40), coloured=False)
    return shaded, [plain(line) for line in shaded.draw(cells[0], frozenset())]


def spot(lines, text):
    return next((line.index(text), y) for y, line in enumerate(lines) if text in line)


@pytest.mark.parametrize(("scheme", "size"), [("h3", 7), ("geohash", 5), ("s2", 12), ("quadkey", 14)])
@pytest.mark.parametrize("lon", [-73.98, 179.97], ids=["a city", "the antimeridian"])
def test_the_map_has_north_up_and_east_right_in_every_grid(scheme, size, lon):
    east = (lon + 0.1 + 180) % 360 - 180
    cells = [
        cell_at(scheme, size, 40.7, lon, 100, "Hot"),
        cell_at(scheme, size, 40.8, east, 20, "Far"),
        cell_at(scheme, size, 0, 0, 0.5, "Stray"),
    ]
    shaded, lines = drawn(cells, scheme)
    (x, y), (far_x, far_y) = spot(lines, "◆"), spot(lines, "•")
    assert far_x > x + 10 and far_y < y - 5
    assert (shaded.cell_at(x, y), shaded.cell_at(far_x, far_y)) == (cells[0].cell, cells[1].cell)
    assert "".join(lines[:-1]).count("█") > 4


@pytest.mark.parametrize("scheme", ["h3", None, "a newer grid"])
def test_cells_all_over_the_world_each_get_a_dot(scheme):
    points = [(89.9, 0), (-60, 170), (10, -100), (0, 20)]
    _, lines = drawn([cell_at("h3", 7, lat, lon, 1, "") for lat, lon in points], scheme)
    assert sum(letter in "◆•█" for letter in "".join(lines[:-1])) == 4


def test_long_names_keep_their_ends():
    assert elide_middle(Span("company.production.rides.validated"), 16).text == "compa….validated"


@pytest.mark.parametrize(("count", "hot"), [(12, 11), (256, 137), (1000, 999)])
def test_the_tallest_partition_is_always_numbered(count, hot):
    rates = [9 if n == hot else 1 for n in range(count)]
    assert str(hot) in plain(partition_chart(rates, 9, 37, 5, lambda _: "calm")[-1]).split()
