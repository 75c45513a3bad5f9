"""Which topic and which letters a command line means."""

import re
from datetime import UTC, datetime

from geowatch.api.client import Client
from geowatch.api.deadletters import Filter, Letter, Position
from geowatch.cli.changing import request
from geowatch.errors import BadInput, NotFound
from geowatch.text import parse_moment, printable

NO_MATCH = "No dead letter matches: `geowatch dlq summary` shows the rules and times that there are."
_POSITION = re.compile(r"([0-9]{1,9}):([0-9]{1,20}(?:-[0-9]{1,20})?)")


async def choose_topic(client: Client, topic: str | None) -> str:
    if topic is not None:
        return topic
    names = [one.topic for one in (await client.dead_letter_topics()).topics]
    if not names:
        raise NotFound("The exporter has no dead-letter topic: add [validator] or [[dead_letters.topics]].")
    if len(names) > 1:
        raise BadInput(f"There are several dead-letter topics: choose one with --topic ({', '.join(names)}).")
    return names[0]


def wanted(
    rule: str | None, since: str | None, until: str | None, key: str | None, text: str | None
) -> Filter:
    for flag, value in (("--rule", rule), ("--key", key), ("--text", text)):
        if value == "":
            raise BadInput(f"{flag} is empty, which every letter would match: fill it in, or leave it out.")
    now = datetime.now(UTC)
    start, end = (None if time is None else parse_moment(time, now) for time in (since, until))
    return request(Filter, rule=rule, since=start, until=end, key=key, text=text)


def position(text: str) -> Position:
    match = _POSITION.fullmatch(text)
    if match is None:
        raise BadInput(
            f"{printable(text, 60)} is not a letter: write PARTITION:OFFSET, as `dlq list` shows it."
        )
    return Position(partition=int(match[1]), offset=int(match[2]) if match[2].isdigit() else match[2])


def spelled(letter: Letter | Position) -> str:
    return f"{letter.partition}:{letter.offset}"
