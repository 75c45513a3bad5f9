"""Polls become incidents and series, within the history's limits, whatever happens to its file."""

import sqlite3
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import pytest

from exporter.history import series
from exporter.history.database import Database
from exporter.history.incidents import read_incidents
from exporter.history.recorder import Recorder
from exporter.history.service import read_report
from geowatch.config.daemon import HistorySettings
from geowatch.keys.salted import Entry, SaltedSet
from geowatch.keys.stored import StoredSet, encode
from geowatch.reports.render import render_html, render_markdown
from tests.support.history import MIDTOWN, START, cells_around, connect, poll

FORMAT_1 = Path(__file__).with_name("format-1.sql")


def record(db, polls, **settings):
    """Each call is one run of the exporter."""
    recorder = None
    for seen in polls:
        now = seen.state.generated_at.timestamp()
        recorder = recorder or Recorder(HistorySettings(**settings), now)
        recorder.record(db, seen, now)
    return read_incidents(db, now, 100)


def salted(why="A crowd"):
    entries = [Entry(topic="t", cell=MIDTOWN, by="entity", salts=(1, 2))]
    when = datetime.fromtimestamp(START + 120, UTC)
    return {"t": SaltedSet(topic="t", version=1, entries=entries, who="ops", when=when, why=why)}


def test_an_incident_keeps_its_worst_verdict_and_its_peak_through_a_restart_and_an_outage():
    db = connect()
    record(db, [poll(0), poll(60, "behind", 900), poll(65, "skewed", 2000), poll(70, "skewed", 5000)])
    later = [
        poll(200, "unknown"),
        poll(205, up=False),
        poll(210, "draining", 800, salted=salted()),
        poll(230, salted=salted()),
    ]
    (incident,) = record(db, later)
    assert (incident.verdict, incident.summary, incident.peak_lag) == ("skewed", "It is skewed.", 5000)
    assert (incident.started_at.timestamp(), incident.ended_at.timestamp()) == (START + 60, START + 230)
    assert [event.text for event in incident.events] == [
        "The exporter started.",
        "behind: It is behind.",
        "skewed: It is skewed.",
        "The salted set became version 1, with 1 cell.",
        "The exporter started.",
        "The broker cannot be read. No answer.",
        "draining: It is draining.",
        "The broker answers again.",
        "healthy: It is healthy.",
    ]


def test_trouble_that_returns_at_once_is_one_incident_and_a_deleted_group_ends_it():
    polls = [poll(0, "behind"), poll(5), poll(10, "behind"), poll(15), poll(500, "stalled"), poll(505, None)]
    second, first = record(connect(), polls)
    assert (first.verdict, first.ended_at.timestamp()) == ("behind", START + 15)
    assert (second.verdict, second.events[-1].text) == ("stalled", "The group is no longer watched.")


def test_old_series_are_thinned_except_around_an_incident_and_then_deleted():
    db = connect()
    record(
        db, [poll(at, "skewed" if 3600 <= at < 3900 else "healthy") for at in range(0, 6 * 3600, 15)], days=1
    )
    assert len(series.read_points(db, "t", START, START + 1800)) == 2
    assert len(series.read_points(db, "t", START + 3300, START + 4200)) == 60
    assert record(db, [poll(2 * series.DAY)], days=1) == []
    assert series.read_points(db, "t", START, START + series.DAY) == []


def test_the_oldest_history_goes_when_the_size_limit_is_reached():
    db = connect()
    polls = [poll(at) for at in range(0, 3 * series.DAY, 900)]
    for seen in polls:
        seen.rates["t"] = seen.rates["t"].repeat(1000)
    record(db, polls, max_megabytes=1)
    (pages,), (size,) = db.execute("PRAGMA page_count").fetchone(), db.execute("PRAGMA page_size").fetchone()
    (free,) = db.execute("PRAGMA freelist_count").fetchone()
    assert 500_000 < (pages - free) * size < 1_100_000
    assert series.read_points(db, "t", START + 3 * series.DAY - 3600, START + 3 * series.DAY)


def test_a_cells_rate_is_known_for_the_same_hour_a_week_later():
    db = connect()
    record(db, [poll(0), poll(600, cells=partial(cells_around, rate=200)), poll(7 * series.DAY + 1800)])
    rates = series.past_rates(db, "t", START + 1800, [MIDTOWN, "quiet"])
    assert (rates[MIDTOWN].rate, rates[MIDTOWN].at_most) == (400, False)
    assert (rates["quiet"].rate, rates["quiet"].at_most) == (8, True)
    assert series.past_rates(db, "t", START + series.DAY, [MIDTOWN]) == {}


def test_markup_in_a_place_or_a_reason_stays_text():
    markup = "<img src=x onerror=alert(1)> [a](http://x) | *b*\n# c"
    db, cells = connect(), partial(cells_around, place=markup)
    record(
        db, [poll(0, "skewed", summary=markup, cells=cells), poll(130, salted=salted(markup), cells=cells)]
    )
    report = read_report(db, None, "eu", START + 200)
    page, text = render_html(report, None), render_markdown(report)
    assert "<img" not in page and page.count("&lt;img") > 5
    assert (
        text.count(r"\<img src=x onerror=alert(1)\> \[a\](http\://x) \| \*b\*\\n\# c")
        == text.count("<img")
        > 5
    )


def test_the_first_map_follows_the_lag_until_a_change():
    def at_rate(seconds, rate, lag, **more):
        return poll(
            seconds, "skewed" if lag else "healthy", lag, cells=partial(cells_around, rate=rate), **more
        )

    db = connect()
    changed = [at_rate(130, 300, 9000, salted=salted()), at_rate(140, 400, 0), at_rate(200, 500, 0)]
    record(db, [at_rate(0, 100, 100), at_rate(5, 200, 1000), *changed])
    report = read_report(db, None, "eu", START + 200)
    assert (report.before.cells.cells[0].rate, report.after.cells.cells[0].rate) == (200, 500)


def test_a_file_of_format_1_opens_whole():
    db = sqlite3.connect(":memory:")
    db.executescript(FORMAT_1.read_text())
    report = read_report(db, 1, "eu", START + 1000)
    assert (report.incident.verdict, report.incident.peak_lag, len(report.incident.events)) == (
        "skewed",
        5000,
        4,
    )
    assert [point.lag for point in report.points] == [5000, 0] and report.points[0].rates == [250, 50, 50, 50]
    assert report.after.salted.entries[0].cell == report.before.cells.cells[0].cell == MIDTOWN
    assert series.past_rates(db, "t", START, [MIDTOWN])[MIDTOWN].rate == 600


def add_poll(seconds, verdict="skewed"):
    return partial(
        Recorder(HistorySettings(), START).record, seen=poll(seconds, verdict), now=START + seconds
    )


async def test_a_damaged_file_is_set_aside_and_recording_goes_on(tmp_path):
    (tmp_path / "history").write_bytes(b"not a database" * 100)
    database = Database(tmp_path / "history")
    assert not await database.write(add_poll(0))
    assert await database.write(add_poll(5))
    assert "history.damaged" in database.notice and database.problem is None
    assert (tmp_path / "history.damaged").read_bytes() == b"not a database" * 100


@pytest.mark.parametrize(
    ("pragma", "problem"), [("user_version = 2", "has format 2"), ("application_id = 1", "another program")]
)
async def test_a_file_that_this_release_cannot_read_is_left_alone(tmp_path, pragma, problem):
    first = Database(tmp_path / "history")
    await first.write(add_poll(0))
    await first.read(lambda db: db.executescript(f"PRAGMA {pragma}; PRAGMA wal_checkpoint(TRUNCATE)"))
    before, second = (tmp_path / "history").read_bytes(), Database(tmp_path / "history")
    assert not await second.write(add_poll(5)) and problem in second.problem
    assert (tmp_path / "history").read_bytes() == before


async def test_a_full_disk_costs_only_the_polls_of_that_time(tmp_path):
    database = Database(tmp_path / "history")
    await database.write(add_poll(0))
    await database.read(lambda db: db.execute("PRAGMA max_page_count = 1").fetchall())
    large = poll(20, "stalled", summary="x" * 50_000)
    assert not await database.write(
        partial(Recorder(HistorySettings(), START).record, seen=large, now=START + 20)
    )
    assert "disk is full" in database.problem
    await database.read(lambda db: db.execute("PRAGMA max_page_count = 100000").fetchall())
    assert await database.write(add_poll(40, "healthy"))
    (incident,) = await database.read(lambda db: read_incidents(db, START + 50, 10))
    assert incident.verdict == "skewed" and incident.ended_at


async def test_a_damaged_row_is_reported_as_a_damaged_file_is(tmp_path):
    database, recorder = Database(tmp_path / "history"), Recorder(HistorySettings(), START)
    add_change = partial(recorder.record, seen=poll(125, salted=salted()), now=START + 125)
    assert await database.write(add_change)
    await database.write(lambda db: db.execute("UPDATE events SET results = '[{'"))
    assert not await database.write(add_change)
    assert "damaged" in database.problem
    assert await database.write(add_change)


def test_changes_between_two_polls_are_all_recorded():
    first = salted()["t"]
    second, third = (first.model_copy(update={"version": n, "why": f"reason {n}"}) for n in (2, 3))
    stored = [StoredSet.read(n, *encode(version)) for n, version in enumerate([third, second, first])]
    polls = [
        poll(125, "skewed", salted={"t": first}),
        poll(130, "skewed", salted={"t": third}, stored_sets={"t": stored}),
    ]
    (incident,) = record(connect(), polls)
    reasons = [event.why for event in incident.events if event.kind == "change"]
    assert reasons == ["A crowd", "reason 2", "reason 3"]


def test_of_many_events_an_incident_shows_the_first_and_the_last():
    polls = [poll(5 * n, ("behind", "draining")[n % 2], summary=f"Poll {n}.") for n in range(300)]
    (incident,) = record(connect(), polls)
    texts = [event.text for event in incident.events if event.kind == "verdict"]
    assert (len(incident.events), texts[0], texts[-1]) == (200, "behind: Poll 0.", "draining: Poll 299.")
