"""The first record that waits on each of many partitions, in a few requests and within a budget."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping

from aiokafka.errors import OffsetOutOfRangeError, TopicAuthorizationFailedError

from geowatch.brokers.errors import BrokerError
from geowatch.brokers.kafka.asking import timely_answers
from geowatch.brokers.kafka.batches import committed_records
from geowatch.brokers.kafka.cluster import Cluster
from geowatch.brokers.kafka.fetch import FetchCall, Fetched, FetchReply, Wanted
from geowatch.brokers.kafka.offsets import EARLIEST, ListOffsetsCall, Offsets
from geowatch.brokers.types import Partition, Waiting

FIRST_TRY_BYTES = 2048
GROWTH = 8
ROUNDS = 8


async def waiting(
    cluster: Cluster, positions: Mapping[Partition, int], budget: int
) -> dict[Partition, Waiting]:
    """A batch that is larger than what was asked for comes back empty, so each round asks for more."""
    layouts = await cluster.layouts({partition.topic for partition in positions})
    leaders = {p: layouts[p.topic].leaders.get(p.number, -1) for p in positions if p.topic in layouts}
    pending = {
        p: Wanted(max(0, at), FIRST_TRY_BYTES) for p, at in positions.items() if leaders.get(p, -1) >= 0
    }
    found: dict[Partition, Waiting] = {}
    for _ in range(ROUNDS):
        if not pending or budget <= 0:
            break
        asked: dict[int, dict[Partition, Wanted]] = defaultdict(dict)
        for partition in _affordable(pending, budget):
            asked[leaders[partition]][partition] = pending[partition]
        questions = {node: _look(cluster, node, asked[node]) for node in asked}
        answers, _ = await timely_answers(questions, cluster.settings.straggler_wait)
        for node, wanted in asked.items():
            outcomes, cost = answers.get(node, ({}, 0))
            budget -= cost
            for partition in wanted:
                if isinstance(outcome := outcomes.get(partition), Wanted):
                    pending[partition] = outcome
                    continue
                del pending[partition]
                if outcome is not None:
                    found[partition] = outcome
        silent = asked.keys() - answers.keys()
        pending = {p: wanted for p, wanted in pending.items() if leaders[p] not in silent}
    return found


def _affordable(pending: Mapping[Partition, Wanted], budget: int) -> list[Partition]:
    chosen: list[Partition] = []
    for partition, wanted in pending.items():
        budget -= wanted.max_bytes
        if chosen and budget < 0:
            break
        chosen.append(partition)
    return chosen


async def _look(
    cluster: Cluster, node: int, asked: Mapping[Partition, Wanted]
) -> tuple[dict[Partition, Waiting | Wanted], int]:
    """For each partition the answer, or what to ask next; and the cost."""
    reply: FetchReply = await cluster.ask(node, FetchCall(asked), "records")
    outcomes: dict[Partition, Waiting | Wanted] = {}
    outside: dict[str, list[int]] = defaultdict(list)
    denied: dict[str, str] = {}
    cost = 0
    for partition, wanted in asked.items():
        if (fetched := reply.partitions.get(partition)) is None:
            continue
        if fetched.error == OffsetOutOfRangeError.errno:
            outside[partition.topic].append(partition.number)
        elif fetched.error == TopicAuthorizationFailedError.errno:
            if partition.topic not in denied:  # Naming the principal may take reading its certificate.
                denied[partition.topic] = str(cluster.failure(fetched.error, "Read", topic=partition.topic))
            outcomes[partition] = Waiting(True, None, denied[partition.topic])
        elif fetched.error:
            cluster.forget(partition.topic)
        else:
            with contextlib.suppress(BrokerError):
                outcomes[partition] = _outcome(partition, wanted, fetched, size_was_no_bar=cost == 0)
        cost += len(fetched.data)
    if outside:
        starts: Offsets = await cluster.ask(node, ListOffsetsCall(outside, EARLIEST))
        for topic, rows in starts.items():
            for partition, start in ((Partition(topic, n), start) for n, error, start in rows if not error):
                expired = start > asked[partition].position
                outcomes[partition] = Wanted(start, FIRST_TRY_BYTES) if expired else Waiting(False, None)
    return outcomes, cost


def _outcome(
    partition: Partition, wanted: Wanted, fetched: Fetched, *, size_was_no_bar: bool
) -> Waiting | Wanted:
    records, position = committed_records(partition, fetched.data, fetched.aborted, wanted.position, 1)
    if records:
        return Waiting(True, records[0].timestamp_ms)
    if position >= fetched.end:
        return Waiting(False, None)
    if position >= fetched.stable_end:
        return Waiting(True, None)  # Behind an open transaction, which may yet be committed.
    if not fetched.data and size_was_no_bar:
        return Waiting(False, None)  # Compaction has removed all the rest.
    return Wanted(position, wanted.max_bytes * GROWTH)
