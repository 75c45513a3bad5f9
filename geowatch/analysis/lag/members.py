"""Follows a group's members, to tell a restart from a stop, and a finished migration from a dead service."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from geowatch.brokers import Membership

UNJOINED_COMMITS = 3
"""After this many commits without a member, a group is taken to use `assign()`. An offset reset makes one."""


class Members(NamedTuple):
    """What is known of a group's members on one topic."""

    size: int | None = None
    owners: Mapping[int, str] = {}
    """By partition number."""
    empty_for: float | None = None
    """How long the group has had no members. None if it has some, or if it reads without joining."""
    left: bool = False
    """Its members now read only other topics, and that seems to be intended."""
    abandoned: bool = False
    """Its members now read only other topics, but it should still read this one."""


class Activity(NamedTuple):
    """What the offsets show of a group on the topic."""

    has_commits: bool
    committed_now: bool
    silent: bool
    """Its commits are overdue, or were never seen to move."""
    end: float
    """The sum of the topic's end offsets. NaN if one is unknown."""


class MemberHistory:
    def __init__(self, topic: str) -> None:
        self._topic = topic
        self._empty_since: float | None = None
        self._unjoined_commits = 0
        self._first_end = math.nan
        self._written = False
        self._gone = False
        self._separate: bool | None = None
        """Whether the topic had members of its own, while others read other topics. None if unseen."""
        self._shape = (0, 0)
        self._shape_since = 0.0

    def update(
        self, now: float, membership: Membership | None, activity: Activity, named: bool, stall_after: float
    ) -> Members:
        """Take in one poll. `named` says that the config expects the group on this topic."""
        by_topic = membership.owners_by_topic if membership else {}
        owners = by_topic.get(self._topic, {})
        if math.isnan(self._first_end):
            self._first_end = activity.end
        self._written |= activity.end > self._first_end
        if owners and membership and not membership.rebalancing:
            self._note_readers(now, membership, stall_after)
        reads_here = bool(owners) or (
            membership is not None and bool(membership.subscribers.get(self._topic))
        )
        if reads_here or activity.committed_now or not activity.has_commits:
            self._gone = False
        elif membership and membership.complete and any(by_topic.values()) and activity.silent:
            self._gone = True  # It stays so while the group rebalances or restarts.
        # If the members were gone before the first poll, only the config can say that they should be here.
        expected = named and self._written if self._separate is None else self._separate
        count = membership.members if membership else None
        empty_for = self._empty_for(now, count, activity.committed_now)
        return Members(count, owners, empty_for, self._gone and not expected, self._gone and expected)

    def _empty_for(self, now: float, count: int | None, committed_now: bool) -> float | None:
        if count:
            self._empty_since, self._unjoined_commits = None, 0
        if count != 0:
            return None
        self._unjoined_commits += committed_now
        if self._empty_since is None or committed_now:
            self._empty_since = now
        return now - self._empty_since if self._unjoined_commits < UNJOINED_COMMITS else None

    def _note_readers(self, now: float, membership: Membership, stall_after: float) -> None:
        """A rolling deploy that drops the topic also divides the members, so a division must last."""
        by_topic = membership.owners_by_topic
        readers = membership.subscribers.get(self._topic) or len(set(by_topic[self._topic].values()))
        separate = len(by_topic) > 1 and readers < membership.members
        if (shape := (readers, membership.members)) != self._shape:
            self._shape, self._shape_since = shape, now
        if self._separate is None or now - self._shape_since >= stall_after:
            self._separate = separate
