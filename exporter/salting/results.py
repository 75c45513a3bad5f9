"""Measures what the last change did: the time until the groups recovered, and the events out of order."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

from geowatch.analysis.planning.backlog import GroupBacklog
from geowatch.api.handover import Overtaken
from geowatch.api.salting import ChangeResult
from geowatch.keys.salted import SaltedSet


@dataclass
class _Timing:
    salted: SaltedSet
    seconds: float = 0
    recovered: bool = False
    seen_late: bool = False


class Results:
    """Times the recovery after each topic's last change, from the polls of this exporter."""

    def __init__(self, started: datetime) -> None:
        self._started = started
        self._timings: dict[str, _Timing] = {}

    def keep_only(self, topics: Collection[str]) -> None:
        self._timings = {topic: timing for topic, timing in self._timings.items() if topic in topics}

    def is_open(self, salted: SaltedSet) -> bool:
        """Whether the groups have yet to be seen recovered from this version."""
        timing = self._timing(salted)
        # After a restart, a backlog may be a new one, and its absence does not say when the old one ended.
        return salted.when is not None and salted.when >= self._started and not (timing and timing.recovered)

    def observe(
        self, salted: SaltedSet, polled: datetime, groups: Sequence[GroupBacklog], held: bool
    ) -> None:
        """Add a poll. `held` says that a handover still holds or releases events."""
        if salted.when is None or polled <= salted.when:
            return
        timing = self._timings[salted.topic] = self._timing(salted) or _Timing(salted)
        late = held or any(group.lag.any() for group in groups)
        timing.seconds = (polled - salted.when).total_seconds() if late or timing.seen_late else 0
        timing.seen_late |= late
        timing.recovered = not late

    def report(self, salted: SaltedSet, overtaken: Sequence[Overtaken]) -> ChangeResult | None:
        if salted.when is None:
            return None
        timing = self._timing(salted)
        counts = [count for count in overtaken if count.version == salted.version]
        return ChangeResult(
            handover=salted.handover,
            predicted_recovery_seconds=salted.predicted_recovery_seconds,
            recovery_seconds=timing.seconds if timing else None,
            recovered=timing.recovered if timing else None,
            predicted_overtaking_events=salted.predicted_overtaking_events,
            overtaking_events=max((count.events for count in counts), default=None),
            overtaking_final=all(count.final and count.complete for count in counts) if counts else None,
        )

    def _timing(self, salted: SaltedSet) -> _Timing | None:
        timing = self._timings.get(salted.topic)
        same = timing and (timing.salted.version, timing.salted.when) == (salted.version, salted.when)
        return timing if same else None
