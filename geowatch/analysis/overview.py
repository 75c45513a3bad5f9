"""Ranks and describes groups in the same way for `geowatch status` and the dashboard."""

from collections.abc import Iterable
from typing import NamedTuple

from geowatch.api.cells import EventFields
from geowatch.api.state import LEVELS, SEVERITY, GroupState, Level, State, TopicState
from geowatch.text import counted


def worst_level(levels: Iterable[Level]) -> Level:
    return min(levels, key=LEVELS.index, default="ok")


def rank(group: GroupState) -> tuple[int, int]:
    """Return a sort key that puts the most urgent group first, and a group that left its topic last."""
    return LEVELS.index(group.level), len(SEVERITY) if group.left else SEVERITY.index(group.verdict)


class OverallStatus(NamedTuple):
    level: Level
    headline: str


def worst_finding(state: State) -> OverallStatus:
    """A known problem ranks above unknown, and groups that left a topic are ignored.

    The pipeline comes before a group of the same level, because it affects every group after the validator.
    """
    if not state.broker.up:
        return OverallStatus(
            "unknown", f"The broker at {state.broker.address} cannot be read. {state.broker.error}"
        )
    groups = [(topic, group) for topic in state.topics for group in topic.groups if not group.left]
    groups.sort(key=lambda pair: rank(pair[1]))
    found = []
    if state.pipeline and state.pipeline.level != "ok":
        found.append(OverallStatus(state.pipeline.level, state.pipeline.summary))
    found += [_group_finding(topic, group) for topic, group in groups if group.level != "ok"]
    found += [OverallStatus("unknown", note) for note in state.notes]
    if not groups:
        found.append(OverallStatus("unknown", "No consumer group is seen, so the lag is unknown."))
    headline = f"{counted(sum(group.verdict == 'healthy' for _, group in groups), 'group')} keeping up."
    if state.pipeline and state.pipeline.cause:
        headline += f" {state.pipeline.summary}"
    found.append(OverallStatus("ok", headline))
    return min(found, key=lambda finding: LEVELS.index(finding.level))


def _group_finding(topic: TopicState, group: GroupState) -> OverallStatus:
    condition = "has lost records" if group.cause == "records_lost" else f"is {group.verdict}"
    return OverallStatus(group.level, f"{group.group} on {topic.topic} {condition}. {group.summary}")


def lag_is_lower_bound(group: GroupState) -> bool:
    """Whether the group may be further behind than `lag_seconds`. Older exporters say so by partition."""
    oldest = (lag for lag in group.partitions if lag.lag_seconds == group.lag_seconds)
    return group.lag_seconds_at_least or any(lag.lag_seconds_at_least for lag in oldest)


def describe_members(group: GroupState) -> str | None:
    """Say how many members the group has, and whether another number would be better."""
    members, useful = group.members, group.useful_members
    if members is None:
        return None
    text = counted(members, "member")
    if useful is None or group.left:
        return text
    if useful > members:
        return f"{text} ({useful:,} would help)"
    if group.level in ("critical", "warning") and group.verdict not in ("healthy", "unknown"):
        return f"{text} (more would not help)"
    return f"{text} ({useful:,} would be enough)" if useful < members else text


def describe_fields(fields: EventFields | None) -> str:
    """Say which paths the sampler reads, and which of them it detected. Empty if there are none."""
    if fields is None:
        return ""
    paths = {"position": ", ".join(fields.position), "time": fields.time, "entity": fields.entity}
    parts = [
        f"{role} {path}" + " (detected)" * (role in fields.detected) for role, path in paths.items() if path
    ]
    return f"Fields: {'; '.join(parts)}" if parts else ""


def runbook_section(cause: str) -> str:
    return f"docs/runbook.md#{cause}"
