"""Decides where a partition is read from, when its log may no longer match the group's commit."""

from typing import NamedTuple

from geowatch.brokers.consumer import ResetReason
from geowatch.brokers.errors import Unsupported
from geowatch.brokers.kafka.client.cluster import Cluster
from geowatch.brokers.kafka.protocol.probes import EpochEndCall
from geowatch.brokers.types import Partition, Watermarks

NO_EPOCH = -1


class LogPosition(NamedTuple):
    offset: int
    epoch: int = NO_EPOCH
    """The leader epoch of the record before it. With it, a truncated log is noticed."""


class StoredCommit(NamedTuple):
    """A commit. Its metadata is the caller's line of text, then a line that identifies the topic."""

    position: LogPosition
    text: str
    source: str
    """`CLUSTER/TOPIC`, both as ids. Other programs' commits have neither. Old brokers give no topic id."""

    @property
    def metadata(self) -> str:
        return f"{self.text}\n{self.source}"

    def is_of_earlier_topic(self, source: str) -> bool:
        """Whether the topic was recreated since. A commit that was copied from another cluster is trusted."""
        (cluster, _, topic), (cluster_now, _, topic_now) = self.source.partition("/"), source.partition("/")
        return cluster == cluster_now and bool(topic and topic_now) and topic != topic_now


class Resumption(NamedTuple):
    position: LogPosition
    reason: ResetReason | None = None
    explanation: str = ""
    lost: int = 0


def resumption(commit: StoredCommit, source: str, log: Watermarks, epoch_end: int) -> Resumption:
    """Choose the position. `epoch_end` is the offset at which the commit's epoch ended, or -1."""
    offset = commit.position.offset
    if commit.is_of_earlier_topic(source):
        return Resumption(LogPosition(log.start), "recreated", "belongs to a deleted topic of that name")
    if 0 <= epoch_end < offset:
        why = f"is no longer in the log, which lost its records from offset {epoch_end} on"
        return Resumption(
            LogPosition(max(epoch_end, log.start)), "truncated", why, max(0, log.start - epoch_end)
        )
    if offset < log.start:
        why = f"has expired, so {log.start - offset:,} records were deleted unread and get no outcome"
        return Resumption(LogPosition(log.start), "expired", why, log.start - offset)
    if offset > log.end:
        return Resumption(
            LogPosition(log.end), "past_end", f"is {offset - log.end:,} past the end of the log"
        )
    return Resumption(commit.position if epoch_end >= 0 else LogPosition(offset))


async def find_epoch_end(cluster: Cluster, partition: Partition, epoch: int) -> int:
    if epoch == NO_EPOCH:
        return -1
    try:
        error, end = await cluster.ask_leader(partition, "Describe", EpochEndCall(partition, epoch))
    except Unsupported:
        return -1
    if error:
        raise cluster.failure(error, "Describe", topic=partition.topic)
    return int(end)
