"""Reads the names, commits and members of groups, without joining them.

Each coordinator gets one request for all its groups. A group's failure is returned as that group's result,
so that one denied group or one dead broker does not hide the others.
"""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

from aiokafka.errors import GroupIdNotFound, TopicAuthorizationFailedError, UnknownTopicOrPartitionError

from geowatch.brokers.arrays import CommitArrays
from geowatch.brokers.errors import BrokerDown, BrokerError, Unsupported
from geowatch.brokers.kafka.client.cluster import Cluster
from geowatch.brokers.kafka.client.offsets import LAYOUT_FRESH_SECONDS, PartitionNumbers
from geowatch.brokers.kafka.client.retry import Answer, RetriableError, gather_answers, retry
from geowatch.brokers.kafka.protocol.commits import (
    CommitMetadataCall,
    CommittedOffsets,
    Coordinator,
    FindCoordinatorsCall,
    OffsetFetchCall,
    ShareOffsetsCall,
)
from geowatch.brokers.kafka.protocol.groups import (
    ConsumerGroupDescribeCall,
    DescribeGroupsCall,
    GroupDescription,
    Member,
    ShareGroupDescribeCall,
    StreamsGroupDescribeCall,
)
from geowatch.brokers.kafka.protocol.internals import ListGroupsRequest
from geowatch.brokers.kafka.protocol.metadata import Address
from geowatch.brokers.types import Membership, PartitionOwners

MAX_COORDINATORS = 20_000
GROUPS_PER_REQUEST = 500

_CONSUMER_PROTOCOLS = ("consumer", "streams", "share", "")
_REBALANCING = ("PreparingRebalance", "CompletingRebalance", "Assigning", "Reconciling")
_UNSUPPORTED_VERSION = 35
_NOTHING_TO_REPORT = {
    GroupIdNotFound.errno,
    TopicAuthorizationFailedError.errno,
    UnknownTopicOrPartitionError.errno,
}
"""Errors that only mean that a group or one of its topics is absent, or hidden from us."""

Results = dict[str, Answer | BrokerError]
"""Each group's answer, or why there is none."""


class Groups:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._coordinators = Coordinators(cluster)
        self._listed: set[str] = set()

    async def names(self, *, complete: bool = False) -> list[str]:
        """List the groups. If a broker does not answer, keep the earlier names, or with `complete` raise."""
        nodes = (await self._cluster.describe([])).nodes
        requests = {node: self._names_on(node) for node in nodes}
        grace = None if complete else self._cluster.settings.straggler_wait
        answers, failures = await gather_answers(requests, grace)
        if failures and (complete or not answers):
            raise next(iter(failures.values()))
        kept = self._listed if len(answers) < len(nodes) else set()
        self._listed = kept.union(*answers.values())
        return sorted(self._listed)

    async def _names_on(self, node: int) -> list[str]:
        async def attempt() -> list[str]:
            reply = await self._cluster.ask(node, ListGroupsRequest())
            if reply.error_code:
                raise self._cluster.failure(reply.error_code, "Describe")
            return [name for name, protocol in reply.groups if protocol in _CONSUMER_PROTOCOLS]

        try:
            return await retry(attempt, self._cluster.settings.timeout)
        except Unsupported:
            raise Unsupported("This broker cannot list groups: name them under [[streams]] groups.") from None

    async def commits(self, wanted: Mapping[str, Collection[str]]) -> Results[dict[str, CommitArrays]]:
        return await self._coordinators.ask(wanted, partial(self._commits_on, wanted))

    async def _commits_on(
        self, wanted: Mapping[str, Collection[str]], coordinator: Address, groups: list[str]
    ) -> Results[dict[str, CommitArrays]]:
        send = partial(self._cluster.connections.ask, coordinator)
        named = await self._partitions_to_name(coordinator, (t for group in groups for t in wanted[group]))
        found: dict[str, CommittedOffsets] = await _in_batches(
            groups, lambda batch: send(OffsetFetchCall({group: wanted[group] for group in batch}, named))
        )
        # A share group has its own request. In the usual one, it looks like a group with no commit.
        empty = [g for g, own in found.items() if not own.has_commits and own.errors <= _NOTHING_TO_REPORT]
        if empty and await self._cluster.connections.supports(coordinator, ShareOffsetsCall.KEY):
            shared: dict[str, CommittedOffsets] = await _in_batches(
                empty, lambda batch: send(ShareOffsetsCall({group: wanted[group] for group in batch}))
            )
            found |= {group: own for group, own in shared.items() if _UNSUPPORTED_VERSION not in own.errors}
        return {group: self._failure(group, own.errors) or own.topics for group, own in found.items()}

    async def metadata(self, group: str, topic: str) -> dict[int, str]:
        """Return the metadata of a group's commits on one topic."""

        async def ask(coordinator: Address, _: list[str]) -> Results[dict[int, str]]:
            call = CommitMetadataCall({group: [topic]}, await self._partitions_to_name(coordinator, [topic]))
            found: CommittedOffsets = (await self._cluster.connections.ask(coordinator, call))[group]
            return {group: self._failure(group, found.errors) or found.metadata.get(topic, {})}

        return unwrap((await self._coordinators.ask([group], ask))[group])

    async def _partitions_to_name(
        self, coordinator: Address, topics: Iterable[str]
    ) -> PartitionNumbers | None:
        """Return None, for all. But a broker that cannot list groups cannot list a group's commits either."""
        if await self._cluster.connections.supports(coordinator, ListGroupsRequest.API_KEY):
            return None
        layouts = await self._cluster.layouts(set(topics), LAYOUT_FRESH_SECONDS)
        return {topic: layout.leaders for topic, layout in layouts.items() if layout.leaders}

    async def members(self, groups: Collection[str]) -> Results[Membership | None]:
        return await self._coordinators.ask(groups, self._members_on)

    async def _members_on(self, coordinator: Address, groups: list[str]) -> Results[Membership | None]:
        try:
            found = await self._descriptions(coordinator, DescribeGroupsCall, groups)
        except Unsupported:
            return dict.fromkeys(groups)
        for call in (ConsumerGroupDescribeCall, ShareGroupDescribeCall, StreamsGroupDescribeCall):
            others = [group for group, description in found.items() if _may_use_other_protocol(description)]
            with contextlib.suppress(Unsupported):
                described = await self._descriptions(coordinator, call, others)
                found |= {g: own for g, own in described.items() if own.error != _UNSUPPORTED_VERSION}
        return {group: self._failure(group, [own.error]) or membership(own) for group, own in found.items()}

    async def describe(self, group: str, *, operations: bool = False) -> GroupDescription:
        """Describe one group with the classic request, which can also report our rights on it."""

        async def ask(coordinator: Address, groups: list[str]) -> Results[GroupDescription]:
            call = partial(DescribeGroupsCall, operations=operations)
            found = await self._descriptions(coordinator, call, groups)
            return {group: self._failure(group, [own.error]) or own for group, own in found.items()}

        return unwrap((await self._coordinators.ask([group], ask))[group])

    async def _descriptions(
        self, coordinator: Address, call: Callable[[list[str]], Any], groups: list[str]
    ) -> dict[str, GroupDescription]:
        return await _in_batches(groups, lambda some: self._cluster.connections.ask(coordinator, call(some)))

    def _failure(self, group: str, errors: Iterable[int]) -> BrokerError | None:
        for error in errors:
            if error and error not in _NOTHING_TO_REPORT:
                return self._cluster.failure(error, "Describe", group=group)
        return None


class Coordinators:
    """Finds and remembers the coordinator of each group, and sends each coordinator its groups."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._known: dict[str, Address] = {}

    async def ask(
        self, groups: Collection[str], ask: Callable[[Address, list[str]], Awaitable[Results[Answer]]]
    ) -> Results[Answer]:
        """Return a result for every group.

        Temporary failures are retried until the timeout, but only for `straggler_wait` if others answered.
        """
        settings, started = self._cluster.settings, time.monotonic()
        results: Results[Answer] = {}
        pending = list(groups)

        async def attempt() -> None:
            nonlocal pending
            results.update(await self._ask_once(pending, ask))
            pending = [group for group in pending if isinstance(results[group], RetriableError)]
            others_wait = len(pending) < len(results) and time.monotonic() > started + settings.straggler_wait
            if pending and not others_wait:
                raise RetriableError("Some groups have no answer yet.")

        with contextlib.suppress(RetriableError):
            await retry(attempt, settings.timeout)
        return results

    async def _ask_once(
        self, groups: list[str], ask: Callable[[Address, list[str]], Awaitable[Results[Answer]]]
    ) -> Results[Answer]:
        results: Results[Answer] = {}
        by_address: dict[Address, list[str]] = defaultdict(list)
        for group, found in (await self._locate(groups)).items():
            if isinstance(found, BrokerError):
                results[group] = found
            else:
                by_address[found].append(group)
        requests = {address: self._ask_one(address, own, ask) for address, own in by_address.items()}
        answers, failures = await gather_answers(requests, self._cluster.settings.straggler_wait)
        for address, own in by_address.items():
            failure = failures.get(address) or BrokerDown(f"Kafka at {address} did not answer in time.")
            results |= dict.fromkeys(own, failure) | answers.get(address, {})
        return results

    async def _ask_one(
        self,
        address: Address,
        groups: list[str],
        ask: Callable[[Address, list[str]], Awaitable[Results[Answer]]],
    ) -> Results[Answer]:
        """Ask one coordinator. After any failure, even a cancellation, its groups are looked up again."""
        try:
            results = await ask(address, groups)
        except Unsupported:
            raise
        except BaseException as error:
            self._forget(groups)
            if type(error) is not BrokerDown:
                raise
            moved, now = RetriableError(str(error)), await self._locate(groups)
            return {g: moved if isinstance(now[g], Address) and now[g] != address else error for g in groups}
        self._forget([group for group, result in results.items() if isinstance(result, BrokerDown)])
        return results

    async def _locate(self, groups: list[str]) -> Results[Address]:
        located: Results[Address] = {group: self._known[group] for group in groups if group in self._known}
        unknown = [group for group in groups if group not in located]
        try:
            found: dict[str, Coordinator] = await _in_batches(
                unknown, lambda batch: self._cluster.ask_any(FindCoordinatorsCall(batch))
            )
        except BrokerError as error:
            return located | dict.fromkeys(unknown, error)
        if len(self._known) + len(found) > MAX_COORDINATORS:
            self._known.clear()
        for group in unknown:
            if (coordinator := found.get(group)) is None:
                located[group] = BrokerDown("Kafka named no coordinator for this group: check its name.")
            elif coordinator.error:
                located[group] = self._cluster.failure(coordinator.error, "Describe", group=group)
            else:
                located[group] = self._known[group] = coordinator.address
        return located

    def _forget(self, groups: Iterable[str]) -> None:
        for group in groups:
            self._known.pop(group, None)


async def _in_batches(
    groups: list[str], send: Callable[[list[str]], Awaitable[dict[str, Answer]]]
) -> dict[str, Answer]:
    """Send a request for many groups at once, or for one at a time if the broker is too old for that."""
    found: dict[str, Answer] = {}
    for start in range(0, len(groups), GROUPS_PER_REQUEST):
        batch = groups[start : start + GROUPS_PER_REQUEST]
        try:
            found |= await send(batch)
        except Unsupported:
            for group in batch:
                found |= await send([group])
    return found


def unwrap(result: Answer | BrokerError) -> Answer:
    """Return one group's answer, or raise its error."""
    if isinstance(result, BrokerError):
        raise result
    return result


def _is_absent(description: GroupDescription) -> bool:
    """Kafka uses one error code for an absent group and for a group of another protocol."""
    return description.error == GroupIdNotFound.errno and description.error_message.endswith("not found.")


def _may_use_other_protocol(description: GroupDescription) -> bool:
    if description.error:
        return description.error == GroupIdNotFound.errno and not _is_absent(description)
    return description.state == "Dead"


def membership(description: GroupDescription) -> Membership | None:
    """Summarize a group's description. Return None if the broker might not know of its consumers."""
    if description.error:
        return Membership(0, {}) if _is_absent(description) else None
    if not description.members:
        # Consumers that use assign() commit without ever joining, so their group has no protocol.
        return Membership(0, {}) if description.protocol or description.state == "Dead" else None
    names = list(map(_name, description.members))
    name_counts = Counter(names)
    owners: dict[str, dict[int, str]] = defaultdict(dict)
    subscribers: Counter[str] = Counter()
    for member, name in zip(description.members, names, strict=True):
        owner = name if name_counts[name] == 1 else f"{name} ({member.id[-8:]})"
        topics = set(member.subscribed)
        for topic, numbers in member.assignment:
            if numbers:
                topics.add(topic)
                owners[topic].update(dict.fromkeys(numbers, owner))
        subscribers.update(topics)
    return Membership(
        len(description.members),
        PartitionOwners(dict(owners)),
        subscribers=dict(subscribers),
        rebalancing=description.state in _REBALANCING,
    )


def _name(member: Member) -> str:
    return f"{member.instance or member.client}@{member.host.lstrip('/')}"
