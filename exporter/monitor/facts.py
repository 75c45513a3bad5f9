"""Holds what the other services have last published for the monitor, which never calls them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class HotCell(NamedTuple):
    cell: str
    place: str
    share: float
    """The cell's share of the partition's traffic."""
    salted_share: float | None = None
    """The share of the cell's traffic that has a salted key."""
    plan_helps: bool | None = None
    """False if the planner is known to have nothing to offer."""


class HotKey(NamedTuple):
    key: str
    share: float
    """The key's share of the partition's records."""


class PartitionSample(NamedTuple):
    """What the sample shows of one partition."""

    byte_rate: float | None = None
    cell: HotCell | None = None
    """The cell with the most records."""
    byte_cell: HotCell | None = None
    """The cell with the most bytes. Its `share` is of the partition's bytes."""
    key: HotKey | None = None
    """The key with the most records, if the keys are not cells."""


@dataclass(frozen=True)
class ValidatorFacts:
    pause_reason: str | None = None
    """A sentence that says why the validator is paused. None if it is not."""
    rule: str | None = None
    """The rule that opened the breaker, or else the rule that rejected the most recent events."""
    recent_events: int = 0
    recent_rejected: int = 0
    recent_swapped: int = 0
    """The recently rejected events whose axes look swapped."""
    lost: int = 0
    """The input records that were deleted before the workers read them, since the exporter started."""
    held_partitions: tuple[int, ...] = ()
    """The input partitions that an ordered handover holds."""
    awaited_groups: tuple[str, ...] = ()


@dataclass
class Facts:
    samples: Mapping[int, Mapping[int, PartitionSample]] = field(default_factory=dict)
    """By `WatchedTopic.epoch`, then by partition, so that a recreated or resized topic gets no old sample."""
    salted: dict[str, frozenset[str]] = field(default_factory=dict)
    """The cells in each topic's salted set."""
    validator: ValidatorFacts | None = None
    """None if this exporter runs no validator."""
