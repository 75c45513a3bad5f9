"""The models for a topic's cells and their traffic."""

from typing import Literal

from geowatch.api.model import Reply


class PartitionShare(Reply):
    partition: int
    share: float
    """The share of the cell's traffic that is on this partition, 0 to 1."""
    of_partition: float | None = None
    """The share of this partition's traffic that comes from the cell, 0 to 1."""
    of_partition_bytes: float | None = None
    """The same share, counted in bytes."""


class Cell(Reply):
    """One grid cell and its traffic. `rate` is in records per second, estimated from the sample."""

    cell: str
    rate: float
    margin: float | None = None
    """The margin of error of `rate`: half the width of its 95% confidence interval."""
    share: float
    """The cell's share of the topic's traffic, 0 to 1."""
    byte_rate: float | None = None
    """Bytes per second of keys, values and headers, before compression."""
    byte_share: float | None = None
    """The cell's share of the topic's bytes, 0 to 1."""
    fair_shares: float | None = None
    """`rate` divided by the mean rate of a partition."""
    trend: Literal["rising", "steady", "falling"] | None = None
    lat: float
    lon: float
    place: str
    salted_share: float = 0
    """The share of the cell's traffic that has a salted key, 0 to 1."""
    partitions: list[PartitionShare]


class TopKey(Reply):
    key: str | None
    rate: float
    share: float
    byte_rate: float | None = None
    partitions: list[PartitionShare]


class EventFields(Reply):
    """Where a topic's events hold their position, time and entity, as dotted paths."""

    position: list[str] = []
    """The path of the geometry, or the paths of the longitude and the latitude."""
    time: str | None = None
    entity: str | None = None
    detected: list[str] = []
    """Which of `position`, `time` and `entity` were found in the events, and not set in the config."""


class Cells(Reply):
    """The busiest cells of a topic. `source` says whether they come from keys or from event positions."""

    topic: str
    scheme: str | None = None
    """The grid of the cell ids: `h3`, `geohash`, `s2` or `quadkey`."""
    source: Literal["key", "payload"] | None = None
    resolution: int | None = None
    partitioners: dict[str, float] | None = None
    """The share of the traffic that each partitioner placed. Null if no known partitioner matches."""
    window_seconds: float = 0
    sampled_records: int = 0
    total_cells: int = 0
    notes: list[str] = []
    cells: list[Cell]
    keys: list[TopKey] = []
    """The busiest keys, if the keys are not cells."""
    fields: EventFields | None = None
    """Null until an event has been read. `notes` says what was detected, and what must be chosen."""
