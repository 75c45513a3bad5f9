"""`dlq summary`, `list` and `show`."""

import asyncio
import sys
from collections.abc import Container, Sequence
from datetime import datetime

from geowatch.api.client import Client
from geowatch.api.deadletters import Filter, Letter, LetterDetail, Page, PageQuery, Position
from geowatch.cli.letters.choosing import NO_MATCH, choose_topic, spelled
from geowatch.cli.output import UNKNOWN, print_json, print_table, say
from geowatch.text import counted, duration, printable

_BARS = "▁▂▃▄▅▆▇█"
_PAGE = 1000
_FOLLOW_PAGE = 100
_FOLLOW_SECONDS = 1
_FOLLOW_MOST = 10_000
_COLUMNS = ("LETTER", "TIME (UTC)", "RULE", "REPLAYED", "KEY", "REASON")


async def summary(client: Client, topic: str | None, as_json: bool) -> None:
    topic = await choose_topic(client, topic)
    counts = await client.dead_letter_summary(topic)
    for _ in range(20):
        if not counts.counting:
            break
        counts = await client.dead_letter_summary(topic)
    if as_json:
        return print_json(counts)
    held = counts.counted if counts.records is None else counts.records
    part = f"; these are the newest {counts.counted:,}" if counts.counted < held else ""
    say(f"{printable(topic)} holds {counted(held, 'dead letter')}{part}.")
    if counts.rules:
        rows = [
            (one.rule, f"{one.total:,}", f"{one.total / counts.counted:.0%}", _bars(one.counts))
            for one in counts.rules
        ]
        print_table(
            ("RULE", ">LETTERS", ">SHARE", f"LAST {duration(len(counts.times) * counts.bucket_seconds)}"),
            rows,
        )
    return None


async def page(
    client: Client, topic: str | None, wanted: Filter, limit: int, cursor: str | None, as_json: bool
) -> None:
    """Goes on through the exporter's scan budgets until it has `limit` letters."""
    topic = await choose_topic(client, topic)
    letters: list[Letter] = []
    scanned = 0
    while True:
        query = PageQuery(**dict(wanted), limit=min(limit - len(letters), _PAGE), cursor=cursor)
        found = await client.dead_letters(topic, query)
        letters += found.records
        cursor, scanned = found.next, scanned + found.scanned
        if cursor is None or len(letters) >= limit:
            break
    if as_json:
        print_json(Page(records=letters, next=cursor, scanned=scanned))
    elif not letters:
        say(NO_MATCH if wanted != Filter() else f"{printable(topic)} holds no dead letters.")
    else:
        print_table(_COLUMNS, map(_row, letters))
        if cursor:
            print("There may be more: raise --limit.", file=sys.stderr)


async def follow(client: Client, topic: str | None, wanted: Filter, limit: int, as_json: bool) -> None:
    """Oldest first, as `tail -f` prints."""
    topic = await choose_topic(client, topic)
    recent = (await client.dead_letters(topic, PageQuery(**dict(wanted), limit=_PAGE))).records
    seen, fresh = dict.fromkeys(map(spelled, reversed(recent))), recent[:limit]
    while True:
        for letter in reversed(fresh):
            seen[spelled(letter)] = None
            if as_json:
                print_json(letter)
            else:
                say("  ".join(UNKNOWN if cell is None else printable(cell) for cell in _row(letter)))
        sys.stdout.flush()
        seen = dict.fromkeys(list(seen)[-2 * _FOLLOW_MOST :])
        await asyncio.sleep(_FOLLOW_SECONDS)
        fresh = await _newer(client, topic, wanted, seen)


async def _newer(client: Client, topic: str, wanted: Filter, seen: Container[str]) -> list[Letter]:
    fresh: list[Letter] = []
    cursor = None
    while len(fresh) < _FOLLOW_MOST:
        found = await client.dead_letters(topic, PageQuery(**dict(wanted), limit=_FOLLOW_PAGE, cursor=cursor))
        unseen = [letter for letter in found.records if spelled(letter) not in seen]
        fresh += unseen
        if (cursor := found.next) is None or len(unseen) < _FOLLOW_PAGE:
            return fresh
    print("Letters come faster than they can be listed: some are left out.", file=sys.stderr)
    return fresh


async def show(client: Client, topic: str | None, position: Position, as_json: bool) -> None:
    letter = await client.dead_letter(await choose_topic(client, topic), position.partition, position.offset)
    if as_json:
        return print_json(letter)
    source = letter.source
    facts = {
        "Letter": spelled(letter),
        "Time": letter.time and f"{_time(letter.time)} UTC",
        "Rule": letter.rule,
        "Reason": letter.reason,
        "Source": source
        and f"{source.topic}, partition {_known(source.partition)}, offset {_known(source.offset)}",
        "Key": letter.key,
        "Size": counted(letter.size, "byte"),
        "Retries": letter.retry_count,
        "Replayed": _replayed(letter),
    }
    for label, fact in facts.items():
        say(f"{label:<9} {printable(_known(fact))}")
    say("\nHeaders")
    for name, value in letter.headers:
        say(printable(f"  {name}: {_known(value)}"))
    return say(f"\n{_payload(letter)}")


def _payload(letter: LetterDetail) -> str:
    if letter.withheld:
        return "The key, the payload and other headers need a token with the payloads scope."
    if letter.pointer:
        return "The event was too large to copy: it is only at its source."
    if letter.payload is None:
        return "There is no payload."
    cut = f"\nCut short: `geowatch dlq export {spelled(letter)}` gives all of it." if letter.truncated else ""
    return f"Payload ({letter.payload_format})\n{letter.payload}{cut}"


def _row(letter: Letter) -> tuple[str | None, ...]:
    key = letter.key and printable(letter.key, 40)
    return (
        spelled(letter),
        _time(letter.time) if letter.time else None,
        letter.rule,
        _replayed(letter),
        key,
        letter.reason,
    )


def _replayed(letter: Letter) -> str | None:
    return {True: "yes", False: "no", None: None}[letter.replayed]


def _known(value: object) -> str:
    return UNKNOWN if value is None else str(value)


def _time(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}"


def _bars(counts: Sequence[int]) -> str:
    """Two buckets to a character, so that the table fits 80 columns."""
    pairs = [sum(counts[index : index + 2]) for index in range(0, len(counts), 2)]
    return "".join(_BARS[(count * len(_BARS) - 1) // max(pairs)] if count else "·" for count in pairs)
