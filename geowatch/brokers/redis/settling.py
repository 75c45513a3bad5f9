"""A batch's outcomes and its acknowledgement, as one script."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from geowatch.brokers.errors import BrokerError, Denied, NoSuchTopic
from geowatch.brokers.redis.catalog import Catalog
from geowatch.brokers.redis.entries import Fields
from geowatch.brokers.redis.link import Argument, Link, script
from geowatch.brokers.redis.writing import Writer
from geowatch.brokers.types import Outgoing
from geowatch.text import printable

_SETTLE = script("settle")
_WIDTHS = [b"%d" % width for width in range(2048)]


class Settlement:
    def __init__(self, link: Link, catalog: Catalog, fields: Fields, writer: Writer) -> None:
        self._link, self._catalog, self._fields, self._writer = link, catalog, fields, writer

    async def run(
        self,
        roster: bytes,
        group: bytes,
        member: bytes,
        inputs: Sequence[tuple[int, bytes, list[bytes]]],
        outcomes: Mapping[str, Sequence[Outgoing]],
    ) -> None:
        """`inputs` are the shards that were taken from, each with its stream and the ids taken."""
        keys = [roster, *(stream for _, stream, _ in inputs)]
        heads: list[Argument] = [group, member, len(inputs)]
        for shard, _, ids in inputs:
            heads += (shard, len(ids), *ids)
        entries: list[bytes] = []
        for topic, records in outcomes.items():
            if not records:
                continue
            layout, shards = await self._writer.place(topic, records)
            by_shard: defaultdict[int, list[Outgoing]] = defaultdict(list)
            for shard, record in zip(shards, records, strict=True):
                by_shard[shard].append(record)
            most = self._writer.max_entries(layout) or 0
            for shard, own in by_shard.items():
                keys.append(layout.streams[shard])
                heads += (int(shard not in layout.unwritten), most, len(own))
                self._flatten(topic, own, entries)
        if len(keys) > 1:
            result, subject = await self._link.call("EVAL", _SETTLE, len(keys), *keys, *heads, *entries)
            if result != b"settled":
                for topic in outcomes:
                    self._catalog.forget(topic)
                raise self._refusal(result, printable(subject))

    def _flatten(self, topic: str, records: list[Outgoing], entries: list[bytes]) -> None:
        fields_of = self._fields.fields
        for record in records:
            fields = fields_of(topic, record)
            entries.append(_WIDTHS[len(fields)])
            entries += fields

    def _refusal(self, result: bytes, subject: str) -> BrokerError:
        if result == b"missing":
            return NoSuchTopic(f"{subject} is no longer a stream, so nothing was written. Create it again.")
        if result == b"denied":
            user = self._link.user
            return Denied(
                f"Redis user {user} may not run {subject.upper()}. Run: ACL SETUSER {user} +{subject}"
            )
        return BrokerError(
            f"Another worker took over {subject}, so this batch is left to it. "
            "If that keeps happening, raise lease under [redis]."
        )
