"""Reports each change of the salted set, its handover and its effect on order, for a headless demo."""

import asyncio
import contextlib
from collections.abc import Callable

from geowatch.api.client import Client
from geowatch.api.endpoint import Endpoint
from geowatch.api.handover import Handover
from geowatch.errors import GeowatchError

INTERVAL_SECONDS = 3


def describe(handover: Handover) -> list[str]:
    lines = [handover.summary] if handover.summary else []
    for measured in handover.overtaken:
        if measured.version == handover.version:
            count = f"{'' if measured.complete else 'at least '}{measured.events:,} events out of order"
            ending = "in all" if measured.final else "so far"
            lines.append(f"Version {measured.version}: {measured.group} has read {count} {ending}.")
    return lines


async def report_news(endpoint: Endpoint, say: Callable[[str], None]) -> None:
    """Say each line when it is new, until cancelled."""
    version, said = 0, list[str]()
    async with Client(endpoint) as client:
        while True:
            await asyncio.sleep(INTERVAL_SECONDS)
            with contextlib.suppress(GeowatchError):
                validator = await client.validator()
                if (handover := validator.handover) is None:
                    continue
                if handover.version != version:
                    salted = await client.salted(validator.output_topic)
                    say(f"Version {salted.version} of {salted.topic}. Salted cells: {len(salted.entries)}.")
                    version = handover.version
                lines = describe(handover)
                for line in lines:
                    if line not in said:
                        say(line)
                said = lines
