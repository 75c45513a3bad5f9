"""The models for the state of the validator's handover from one version of the salted set to the next."""

from geowatch.api.model import Reply
from geowatch.text import printable

OVERDUE_SECONDS = 30
"""A hold that outlasts its timeout by this much has no worker to end it."""


class PartitionHandover(Reply):
    """An input partition whose handover is not finished."""

    partition: int
    phase: str
    """`waiting`: the groups still read the old route, but no event is held. `holding`: the partition is
    paused at an event of a changed cell. `releasing`: the held events go out at the pace of the groups.
    `abandoned`: the hold timed out, and the old route stays until the groups keep up."""
    version: int
    """The version of the salted set by which the partition is routed."""
    target: int
    """The version that it is handed over to."""
    seconds: float
    """The time in this phase."""
    held_records: int | None = None
    """The records that wait in the partition while it is `holding` or `releasing`."""
    awaited_group: str | None = None
    """The group that has the most left to read."""
    awaited_partition: int | None = None
    """The output partition on which that group is awaited."""


class Overtaken(Reply):
    """The measured effect of one change on the order in which one group read its events."""

    version: int
    group: str
    events: int
    """The events that the group read after a newer event of the same entity and cell, or sub-area if the
    cell is split. Events of one commit count as in order."""
    final: bool
    """Whether the measurement has ended."""
    complete: bool = True
    """False if the measurement ended early, so that `events` is a lower bound."""


class Handover(Reply):
    """The state of the handover. It is read from the broker, so every exporter shows the same."""

    version: int
    """The newest version of the salted set."""
    timeout_seconds: float
    partitions: list[PartitionHandover] = []
    overtaken: list[Overtaken] = []
    """The measurements of recent changes, newest first."""

    @property
    def pending(self) -> bool:
        """Whether some input partition has not finished its handover."""
        return bool(self.partitions)

    @property
    def delayed(self) -> tuple[int, ...]:
        """The input partitions whose lag the handover causes."""
        limit = self.timeout_seconds + OVERDUE_SECONDS
        held = [state for state in self.in_phase("holding") if state.seconds <= limit]
        return tuple(sorted(state.partition for state in held + self.in_phase("releasing")))

    @property
    def awaited_groups(self) -> tuple[str, ...]:
        """The groups for which records are held."""
        return tuple(sorted({group for state in self.in_phase("holding") if (group := state.awaited_group)}))

    def in_phase(self, phase: str) -> list[PartitionHandover]:
        return [state for state in self.partitions if state.phase == phase]

    @property
    def summary(self) -> str | None:
        """One sentence about the most urgent phase. None if nothing is pending."""
        phases = map(self.in_phase, ("abandoned", "holding", "releasing", "waiting"))
        states = next(filter(None, phases), None)
        if states is None:
            return None
        longest = max(states, key=lambda state: state.seconds)
        numbers = ", ".join(str(state.partition) for state in states[:6]) + ("…" if len(states) > 6 else "")
        where = f"input partition{'s' if len(states) > 1 else ''} {numbers}"
        records = f"{sum(state.held_records or 0 for state in states):,} records"
        group = printable(longest.awaited_group, 80) if longest.awaited_group else "the consumers"
        if longest.phase == "abandoned":
            return (
                f"Version {longest.target} is not in use on {where}: {group} did not catch up within "
                f"{self.timeout_seconds:g} s. It is tried again when the groups keep up."
            )
        if longest.phase == "holding":
            waited = f"{longest.seconds:.0f} s"
            return f"The handover holds {records} on {where}, and has waited {waited} for {group}."
        if longest.phase == "releasing":
            return f"The handover releases {records} from {where}, as fast as the consumers read."
        return f"Version {longest.target} waits for {group} on {where}. No record is held."
