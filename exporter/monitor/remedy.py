"""Names the source of a hot partition's traffic, and chooses the advice for it."""

from collections.abc import Collection

from exporter.monitor.facts import HotCell, PartitionSample
from exporter.monitor.poller import PolledTopic
from geowatch.analysis.lag.summary import TrafficSource
from geowatch.text import printable

ADOPTED = 0.9
LARGE_SHARE = 0.2
"""A cell or key is named as the cause from this share of its partition's traffic."""
FASTER = "make that partition's consumer faster"


def find_source(
    polled: PolledTopic, sample: PartitionSample, salted: Collection[str], in_bytes: bool
) -> TrafficSource:
    """`salted` holds the cells that have an entry in the topic's salted set."""
    if not in_bytes and sample.key is not None and sample.key.share >= LARGE_SHARE:
        key, share = printable(sample.key.key, 80), sample.key.share
        step = f"check why that key sends so much, divide it in the producer, or {FASTER}"
        return TrafficSource(
            step, f"Key {key} is {share:.0%} of its traffic.", "hot_key", key=key, share=share
        )
    hot = sample.byte_cell if in_bytes else sample.cell
    step = _step(polled, hot, salted)
    if hot is None:
        return TrafficSource(step)
    place = printable(hot.place, 80)
    name = f"{place[0].upper()}{place[1:]} ({hot.cell})" if place else f"Cell {hot.cell}"
    sentence = f"{name} is {hot.share:.0%} of its {'bytes' if in_bytes else 'traffic'}."
    cause = "hot_cell" if hot.share >= LARGE_SHARE else None
    return TrafficSource(step, sentence, cause, hot.cell, place or None, share=hot.share)


def _step(polled: PolledTopic, hot: HotCell | None, salted: Collection[str]) -> str:
    if polled.topic.unsaltable:
        return "balance the traffic in the producers, since keys do not choose the partition here"
    if polled.limits and polled.limits.compacted:
        return f"{FASTER}, since a compacted topic cannot be salted"
    if not polled.streams[0].sample:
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
    if polled.streams[0].require == "cell" and hot.share > ADOPTED:
        return f"{FASTER}, since the cell's order is required and so it cannot be split"
    return "apply the plan"
