"""Reads the names, commits and members of consumer groups, without joining them."""

from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from aiokafka.errors import GroupIdNotFound, TopicAuthorizationFailedError, UnknownTopicOrPartitionError

from geowatch.brokers.errors import BrokerDown, Unsupported
from geowatch.brokers.kafka.client.cluster import Cluster
from geowatch.brokers.kafka.client.offsets import LAYOUT_FRESH_SECONDS
from geowatch.brokers.kafka.client.retry import Answer, RetriableError, retry, timely_answers
from geowatch.brokers.kafka.protocol.groups import (
    CommittedOffsets,
    ConsumerGroupDescribeCall,
    DescribeGroupCall,
    GroupDescription,
    Member,
    OffsetFetchCall,
)
from geowatch.brokers.kafka.protocol.internals import FindCoordinatorRequest, ListGroupsRequest
from geowatch.brokers.kafka.protocol.metadata import Address
from geowatch.brokers.types import Commit, Membership, Partition

MAX_COORDINATORS = 20_000

_CONSUMER_PROTOCOLS = ("consumer", "streams", "")
_TOPIC_IS_ABSENT = (TopicAuthorizationFailedError.errno, UnknownTopicOrPartitionError.errno)


class Groups:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._coordinators: dict[str, Address] = {}
        self._listed: set[str] = set()

    async def names(self) -> list[str]:
        """List the groups. While a broker does not answer, the earlier names stay in the list."""
        nodes = (await self._cluster.describe([])).nodes
        requests = {node: self._names_on(node) for node in nodes}
        answers, failures = await timely_answers(requests, self._cluster.settings.straggler_wait)
        if failures and not answers:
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

    async def commits(self, group: str, topics: Collection[str]) -> dict[Partition, Commit]:
        async def attempt() -> dict[Partition, Commit]:
            coordinator = await self._coordinator(group)
            named = None
            # A broker that cannot list groups cannot list a group's commits either.
            if not await self._cluster.connections.supports(coordinator, ListGroupsRequest.API_KEY):
                layouts = await self._cluster.layouts(topics, LAYOUT_FRESH_SECONDS)
                named = {topic: layout.leaders for topic, layout in layouts.items() if layout.leaders}
            reply: CommittedOffsets = await self._ask(group, OffsetFetchCall(group, topics, named))
            for error in (reply.error, *reply.topic_errors.values()):
                if error not in _TOPIC_IS_ABSENT:
                    self._check(group, error)
            return reply.commits

        return await self._retry(group, attempt)

    async def members(self, group: str) -> Membership | None:
        try:
            description = await self.describe(group)
        except Unsupported:
            return None
        if description.state == "Dead":
            try:
                description = await self._describe(group, ConsumerGroupDescribeCall(group))
            except Unsupported:
                return Membership(0, {})
        return membership(description)

    async def describe(self, group: str, *, operations: bool = False) -> GroupDescription:
        return await self._describe(group, DescribeGroupCall(group, operations=operations))

    async def _describe(
        self, group: str, call: DescribeGroupCall | ConsumerGroupDescribeCall
    ) -> GroupDescription:
        async def attempt() -> GroupDescription:
            description: GroupDescription = await self._ask(group, call)
            # Kafka refuses the whole KIP-848 request if the group also reads a topic that is hidden from us.
            if description.error not in (GroupIdNotFound.errno, TopicAuthorizationFailedError.errno):
                self._check(group, description.error)
            return description

        return await self._retry(group, attempt)

    async def _retry(self, group: str, attempt: Callable[[], Awaitable[Answer]]) -> Answer:
        """Retry a request. After any failure, even a cancellation, look up the coordinator again."""

        async def attempt_and_forget() -> Answer:
            known = self._coordinators.get(group)
            try:
                return await attempt()
            except Unsupported:
                raise
            except BaseException as error:
                self._coordinators.pop(group, None)
                if known and type(error) is BrokerDown and await self._coordinator(group) != known:
                    raise RetriableError(str(error)) from None
                raise

        return await retry(attempt_and_forget, self._cluster.settings.timeout)

    async def _ask(self, group: str, call: Any) -> Any:
        return await self._cluster.connections.ask(await self._coordinator(group), call)

    async def _coordinator(self, group: str) -> Address:
        if (address := self._coordinators.get(group)) is None:
            reply = await self._cluster.ask_any(FindCoordinatorRequest(group, 0))
            self._check(group, reply.error_code)
            if len(self._coordinators) >= MAX_COORDINATORS:
                self._coordinators.clear()
            address = self._coordinators[group] = Address(reply.host, reply.port)
        return address

    def _check(self, group: str, error: int) -> None:
        if error:
            raise self._cluster.failure(error, "Describe", group=group)


def membership(description: GroupDescription) -> Membership | None:
    """Summarize a group's description. Return None if the broker might not know of its consumers."""
    if description.error:
        absent = description.error == GroupIdNotFound.errno and description.error_message.endswith(
            "not found."
        )
        return Membership(0, {}) if absent else None
    if not description.members and not description.protocol:
        return None  # Its consumers use assign(): they commit without ever joining.
    name_counts = Counter(map(_name, description.members))
    owners: dict[Partition, str] = {}
    for member in description.members:
        name = _name(member)
        owners |= dict.fromkeys(
            member.partitions, name if name_counts[name] == 1 else f"{name} ({member.id[-8:]})"
        )
    return Membership(len(description.members), owners)


def _name(member: Member) -> str:
    return f"{member.instance or member.client}@{member.host.lstrip('/')}"
