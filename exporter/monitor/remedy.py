"""Chooses the advice for a hot partition, from its hottest cell and the salted set."""

from collections.abc import Collection

from exporter.monitor.facts import HotCell
from exporter.monitor.poller import PolledTopic
from geowatch.analysis.lag.summary import Remedy
from geowatch.text import printable

ADOPTED = 0.9
FASTER = "make that partition's consumer faster"


def choose_remedy(survey: PolledTopic, hot: HotCell | None, salted: Collection[str]) -> Remedy:
    """`salted` holds the cells that have an entry in the topic's set."""
    source = None
    if hot is not None:
        place = printable(hot.place, 80)
        name = f"{place[0].upper()}{place[1:]} ({hot.cell})" if place else f"Cell {hot.cell}"
        source = f"{name} is {hot.share:.0%} of its traffic."
    return Remedy(source, _step(survey, hot, salted))


def _step(survey: PolledTopic, hot: HotCell | None, salted: Collection[str]) -> str:
    if survey.topic.unsaltable:
        return "spread the traffic in the producers, since keys do not choose the partition here"
    if survey.limits and survey.limits.compacted:
        return f"{FASTER}, since a compacted topic cannot be salted"
    if not survey.streams[0].sample:
        return "set `sample = true` on this stream to find the cause"
    if hot is None:
        return "see `geowatch cells` for what its traffic is made of"
    if hot.cell in salted:
        if hot.salted_share is None:
            return "the cell is salted already, so check that the producers follow the salted set"
        if hot.salted_share < ADOPTED:
            return f"the cell is in the salted set, but only {hot.salted_share:.0%} of it is salted so far"
        return "the cell is salted already, so see `geowatch plan` for what more can be done"
    if hot.plan_helps is False:
        return "salting cannot fix this, and `geowatch plan` says what would"
    if survey.streams[0].require == "cell" and hot.share > ADOPTED:
        return f"{FASTER}, since the cell's order is required and so it cannot be spread"
    return "apply the plan"
