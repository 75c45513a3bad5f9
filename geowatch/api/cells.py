"""The places behind a topic's traffic."""

from typing import Literal

from geowatch.api.model import Reply


class PartitionShare(Reply):
    partition: int
    share: float
    """The part of the cell's traffic that was seen on this partition, 0 to 1."""
    of_partition: float | None = None
    """The part of this partition's traffic that is the cell's, 0 to 1."""


class Cell(Reply):
    cell: str
    rate: float
    margin: float | None = None
    """Half the 95% interval of `rate`."""
    share: float
    """Of the topic's traffic, 0 to 1."""
    fair_shares: float | None = None
    """`rate` over the mean partition's."""
    trend: Literal["rising", "steady", "falling"] | None = None
    lat: float
    lon: float
    place: str
    salted_share: float = 0
    """The part of the cell's traffic whose key carries a salt."""
    partitions: list[PartitionShare]


class TopKey(Reply):
    key: str | None
    rate: float
    share: float
    partitions: list[PartitionShare]


class Cells(Reply):
    topic: str
    scheme: str | None = None
    """What the cell ids are: `h3`, `geohash`, `s2` or `quadkey`."""
    source: Literal["key", "payload"] | None = None
    resolution: int | None = None
    partitioners: dict[str, float] | None = None
    """Each partitioner's share of the traffic; None where none fits."""
    window_seconds: float = 0
    sampled_records: int = 0
    total_cells: int = 0
    notes: list[str] = []
    cells: list[Cell]
    keys: list[TopKey] = []
    """The busiest keys, where keys are not cells."""
