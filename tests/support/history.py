"""Made-up polls for the history, with time passed in."""

import sqlite3
from datetime import UTC, datetime

import h3
import numpy as np

from exporter.history.database import SCHEMA
from exporter.history.recorder import Observation
from geowatch.api.cells import Cell, Cells, PartitionShare
from geowatch.api.state import BrokerState, GroupState, State, TopicState

START = 1_800_000_000
MIDTOWN = "872a100d6ffffff"


def connect():
    db = sqlite3.connect(":memory:")
    db.executescript(SCHEMA)
    return db


def cells_around(topic, limit, rate=600, place="Midtown"):
    names = sorted(h3.grid_disk(MIDTOWN, 4), key=lambda cell: h3.grid_distance(MIDTOWN, cell))[:limit]
    cells = [
        Cell(
            cell=name,
            rate=rate / rank,
            share=0.2 / rank,
            lat=0,
            lon=0,
            place=place,
            partitions=[PartitionShare(partition=rank % 4, share=1)],
        )
        for rank, name in enumerate(names, 1)
    ]
    return Cells(topic=topic, scheme="h3", cells=cells, window_seconds=60)


def poll(seconds, verdict="healthy", lag=0, *, up=True, summary=None, **more):
    """One topic `t`, read by the group `g`. A verdict of None leaves the group out."""
    groups = (
        [
            GroupState(
                group="g",
                verdict=verdict,
                summary=summary or f"It is {verdict}.",
                lag=lag,
                lag_seconds=lag / 100,
                partitions=[],
            )
        ]
        if verdict
        else []
    )
    state = State(
        generated_at=datetime.fromtimestamp(START + seconds, UTC),
        interval=5,
        broker=BrokerState(up=up, kind="kafka", address="broker:9092", error=None if up else "No answer."),
        topics=[TopicState(topic="t", rate=400, skew_cv=0.5, partitions=[], groups=groups)],
    )
    return Observation(state, {"t": np.array([250.0, 50, 50, 50])}, **{"cells": cells_around, **more})
