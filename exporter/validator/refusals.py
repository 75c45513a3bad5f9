"""Writing records of which the broker may refuse some for good, such as those that are too large."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping

from geowatch.brokers import Outgoing, Refused, Relay, TooLarge
from geowatch.validation.rules import LIMIT, Failure

REFUSED = "STR_OUTPUT_001"
"""The event passed every rule, but the output topic will not take it."""


def as_failure(refusal: Refused) -> Failure:
    return Failure(LIMIT if isinstance(refusal, TooLarge) else REFUSED, str(refusal))


async def write_what_fits(relay: Relay, topic: str, records: Mapping[int, Outgoing]) -> dict[int, Refused]:
    """Write all that the topic takes, in order within each partition; return why not for the rest."""
    refused: dict[int, Refused] = {}

    async def write(indexes: list[int]) -> None:
        try:
            await relay.offer(topic, [records[index] for index in indexes])
        except Refused as refusal:
            if len(indexes) == 1:
                refused[indexes[0]] = refusal
            else:
                await write(indexes[: len(indexes) // 2])
                await write(indexes[len(indexes) // 2 :])

    shares: dict[int | None, list[int]] = defaultdict(list)
    for index, record in records.items():
        shares[record.partition].append(index)
    for share in shares.values():
        await write(share)
        await asyncio.sleep(0)  # A refusal may come without any I/O, and heartbeats need their turn.
    return refused
