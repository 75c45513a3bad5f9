"""The handover of one input partition, as a state machine without I/O.

Consumers of two partitions do not coordinate. So a cell's events may take a new route only after every
protected group has committed past the cell's events on the old route:

1. Each commit of an input partition carries a `Marker` with the version of the salted set that routes it.
2. From the moment that a worker knows a newer version, it writes no event of a changed cell. The first such
   event pauses the input partition.
3. The fence is the end of the output partitions, read after that moment.
4. When the groups have passed the fence on the partitions that the changed cells leave, the worker commits a
   marker with the new version. Only then does it write by that version.

A fence is never stored: a partition's next owner takes a new one. The validator keeps order only within an
input partition, so each input partition is handed over alone, even if several of them feed one cell.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import msgspec

Phase = Literal["waiting", "holding", "releasing", "abandoned"]

_LONGEST_GROUP_NAME = 200


class Version(NamedTuple):
    number: int
    checksum: int
    """Of the set's routes. Numbers start again at 1 if the set's topic is deleted."""


class Awaited(NamedTuple):
    group: str
    partition: int


class Marker(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="geowatch_handover", tag=1):
    """The part of the state that is stored, as JSON, in the metadata of each commit.

    A later release may add fields. It changes the tag only if this release must not use its markers.
    """

    version: Version
    target: Version | None = None
    holding: bool = False
    releasing: bool = False
    abandoned: bool = False
    since: float = 0
    """When the phase began, in seconds since 1970. The timeout of a hold therefore outlasts its worker."""
    awaited: Awaited | None = None

    @classmethod
    def decode(cls, metadata: str) -> Self | None:
        """Return None for a commit that was made by an older release, without `rekey`, or by a tool."""
        try:
            return msgspec.json.decode(metadata, type=cls)
        except msgspec.DecodeError:
            return None

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @property
    def phase(self) -> Phase | None:
        if self.holding:
            return "holding"
        if self.abandoned:
            return "abandoned"
        if self.releasing:
            return "releasing"
        return None if self.target is None else "waiting"


class GroupPositions(NamedTuple):
    """How far the protected groups have read the output topic, as positions."""

    started: float
    """A time before any of the positions was requested."""
    ends: Mapping[int, int]
    groups: Mapping[str, Mapping[int, int]]
    """For each group, the first unread position on each partition that it reads."""

    def awaited(self, fence: Mapping[int, int], partitions: frozenset[int]) -> Awaited | None:
        """Return the group that is furthest from the fence, or None if all groups have passed it."""
        distances = [
            (fence[partition] - position, Awaited(group[:_LONGEST_GROUP_NAME], partition))
            for group, positions in self.groups.items()
            for partition, position in positions.items()
            if partition in partitions and position < fence[partition]
        ]
        return max(distances)[1] if distances else None


class Goal(NamedTuple):
    """The newest version, and what it takes to get there from a partition's version."""

    version: Version
    leaves: frozenset[int]
    """The output partitions that cells leave in order. Without any, there is nothing to wait for."""
    can_stay: bool = True
    """False if the partition's version is no longer stored, so that nothing can be written by it."""


@dataclass(frozen=True)
class HandoverState:
    """A worker may act on a state only after it has committed the state's marker."""

    marker: Marker
    fence_after: float
    """The time of the last moment at which a changed cell may have been written by the old route."""
    fence: Mapping[int, int] | None = None
    paused: bool = False
    """Whether the next record is known to belong to a changed cell."""

    @classmethod
    def resumed(cls, stored: Marker | None, newest: Version, now: float) -> Self:
        """Start from the last commit. A worker that stores no marker routes by the newest version."""
        if stored is None:
            return cls(Marker(newest), now)
        return cls(msgspec.structs.replace(stored, since=min(stored.since, now)), now)

    @property
    def guards(self) -> bool:
        """Whether the events of changed cells must be held."""
        return self.marker.target is not None and not self.marker.abandoned

    def advance(
        self, goal: Goal, progress: GroupPositions | None, now: float, timeout: float
    ) -> "HandoverState":
        """Return the next state. Call it only while no write is in flight."""
        marker = self.marker
        if goal.version == marker.version and marker.target is None:
            return self
        if goal.version == marker.version or not goal.leaves:
            return self._switch(goal.version, now)
        state = self
        if goal.version != marker.target or (marker.abandoned and not goal.can_stay):
            state = self._restart(now, target=goal.version, abandoned=False)
        # A partition that did not answer is missing from `progress`, and must not look passed.
        if progress and progress.started > state.fence_after and goal.leaves <= progress.ends.keys():
            fence = state.fence if state.fence and goal.leaves <= state.fence.keys() else progress.ends
            awaited = progress.awaited(fence, goal.leaves)
            if awaited is None and state.marker.abandoned:
                return state._restart(now, abandoned=False)
            if awaited is None:
                return state._switch(goal.version, now)
            state = replace(state._marked(now, awaited=awaited), fence=fence)
        return state._check_timeout(goal, now, timeout)

    def polled(self, held: bool, now: float) -> "HandoverState":
        """Note that records were polled, and whether one of them belongs to a changed cell."""
        if held:
            return replace(self._marked(now, holding=True), paused=True)
        if self.marker.holding:
            # A newer version has left the held cell as it was.
            return self._marked(now, holding=False, releasing=True)
        return self

    def released(self, now: float) -> "HandoverState":
        return self._marked(now, releasing=False)

    def _check_timeout(self, goal: Goal, now: float, timeout: float) -> "HandoverState":
        if self.marker.holding and now - self.marker.since > timeout:
            if not goal.can_stay:
                return self._switch(goal.version, now)
            return self._restart(now, holding=False, releasing=False, abandoned=True)
        if self.marker.abandoned and now - self.fence_after > timeout:
            # While abandoned, a fence is only a trial: it shows whether a new hold would end in time.
            return self._restart(now)
        return self

    def _switch(self, version: Version, now: float) -> "HandoverState":
        releasing = self.marker.holding or self.marker.releasing
        flags = {"holding": False, "releasing": releasing, "abandoned": False}
        return self._restart(now, version=version, target=None, awaited=None, **flags)

    def _restart(self, now: float, **changes: object) -> "HandoverState":
        """Change the marker, drop the fence and end the pause."""
        return HandoverState(self._marked(now, **changes).marker, fence_after=now)

    def _marked(self, now: float, **changes: object) -> "HandoverState":
        marker = msgspec.structs.replace(self.marker, **changes)
        if marker.phase != self.marker.phase:
            marker = msgspec.structs.replace(marker, since=round(now, 3) if marker.phase else 0)
        return replace(self, marker=marker)
