"""Stores and reads each topic's series and its cells' hourly rates, and deletes what is too old."""

import sqlite3
import zlib
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from geowatch.api.incidents import PastRate

HOUR, DAY = 3600, 86_400
THINNED_SECONDS = 900
"""One point in this time is kept for the whole retention."""
DETAILED_SECONDS = 2 * HOUR
"""The other points are kept this long, unless they are near the start of an incident or near a change."""
CELLS_PER_HOUR = 50

_MAX_POINTS_READ = 600
_PACKED_FROM = 200

Lags = dict[str, tuple[int | None, float | None]]
"""Each group's lag in records and in seconds."""


class StoredPoint(NamedTuple):
    at: float
    rate: float | None
    skew_cv: float | None
    rates: NDArray[np.floating]
    """Each partition's rate, or NaN."""
    lags: Lags


def pack(value: object) -> bytes:
    """Encode as JSON, compressed unless it is short. The first byte tells which."""
    text = msgspec.json.encode(value)
    return text if len(text) < _PACKED_FROM else b"z" + zlib.compress(text, 1)


def unpack(data: bytes) -> bytes:
    return zlib.decompress(data[1:]) if data.startswith(b"z") else data


def add_points(
    db: sqlite3.Connection, points: Mapping[str, StoredPoint], kept: Collection[str], retention: float
) -> None:
    """Store one point for each topic. Those of the `kept` topics stay for the whole retention."""
    rows = (
        (
            topic,
            point.at,
            point.at + (retention if topic in kept else min(DETAILED_SECONDS, retention)),
            point.rate,
            point.skew_cv,
            point.rates.astype("<f4").tobytes(),
            pack(point.lags),
        )
        for topic, point in points.items()
    )
    db.executemany("INSERT INTO points VALUES (?, ?, ?, ?, ?, ?, ?)", rows)


def keep_points(db: sqlite3.Connection, topic: str, since: float, retention: float) -> None:
    db.execute("UPDATE points SET expires = at + ? WHERE topic = ? AND at >= ?", (retention, topic, since))


def read_points(db: sqlite3.Connection, topic: str, start: float, end: float) -> list[StoredPoint]:
    """Return the points with `start <= at < end`, oldest first. Of many, evenly spaced ones are chosen."""
    found = db.execute(
        "SELECT rowid FROM points WHERE topic = ? AND at >= ? AND at < ? ORDER BY at", (topic, start, end)
    ).fetchall()
    query = "SELECT at, rate, skew_cv, rates, lags FROM points WHERE rowid = ?"
    rows = (db.execute(query, rowid).fetchone() for rowid in found[:: len(found) // _MAX_POINTS_READ + 1])
    return [
        StoredPoint(
            at, rate, skew_cv, np.frombuffer(rates, "<f4"), msgspec.json.decode(unpack(lags), type=Lags)
        )
        for at, rate, skew_cv, rates, lags in rows
    ]


def add_cell_rates(db: sqlite3.Connection, topic: str, at: float, rates: Mapping[str, float]) -> None:
    """Add one sample to the mean rates of its hour."""
    samples, means = _cell_hour(db, topic, at) or (0, {})
    merged = {
        cell: (means.get(cell, 0) * samples + rates.get(cell, 0)) / (samples + 1)
        for cell in means.keys() | rates
    }
    busiest = sorted(merged, key=merged.__getitem__, reverse=True)[:CELLS_PER_HOUR]
    row = topic, int(at // HOUR), samples + 1, pack({cell: round(merged[cell], 3) for cell in busiest})
    db.execute("REPLACE INTO cell_hours VALUES (?, ?, ?, ?)", row)


def past_rates(db: sqlite3.Connection, topic: str, at: float, cells: Iterable[str]) -> dict[str, PastRate]:
    """Return the cells' mean rates in the hour of `at`; nothing if that hour was not recorded."""
    if (hour := _cell_hour(db, topic, at)) is None:
        return {}
    _, means = hour
    absent = (
        PastRate(rate=min(means.values()), at_most=True) if len(means) == CELLS_PER_HOUR else PastRate(rate=0)
    )
    return {cell: PastRate(rate=means[cell]) if cell in means else absent for cell in cells}


def _cell_hour(db: sqlite3.Connection, topic: str, at: float) -> tuple[int, dict[str, float]] | None:
    query = "SELECT samples, rates FROM cell_hours WHERE topic = ? AND hour = ?"
    row = db.execute(query, (topic, int(at // HOUR))).fetchone()
    return row and (row[0], msgspec.json.decode(unpack(row[1])))


def prune(db: sqlite3.Connection, now: float, retention: float, max_bytes: int) -> None:
    """Delete what is past its time. If the rest is still too large, delete the oldest of it too."""
    db.execute("DELETE FROM points WHERE expires < ?", (now,))
    # Two more hours, so that the same hour last week is still there.
    age = retention + 2 * HOUR
    while True:
        db.execute("DELETE FROM events WHERE at < ?", (now - age,))
        db.execute("DELETE FROM cell_hours WHERE hour < ?", ((now - age) // HOUR,))
        db.execute("DELETE FROM incidents WHERE ended < ?", (now - age,))
        db.execute("DELETE FROM maps WHERE at < ?", (now - age,))
        if _used_bytes(db) <= max_bytes or age < 1:
            break
        age *= 0.9
        db.execute("DELETE FROM points WHERE at < ?", (now - age,))
    db.executescript("PRAGMA incremental_vacuum")


def _used_bytes(db: sqlite3.Connection) -> int:
    pages, free, size = (
        db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)
