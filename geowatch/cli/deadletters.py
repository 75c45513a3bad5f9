"""Does the work of `geowatch dlq`: browsing and exporting dead letters."""

import asyncio
import codecs
import contextlib
import csv
import io
import re
import sys
from base64 import b64decode
from collections.abc import Container, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from geowatch.api.client import Client
from geowatch.api.deadletters import (
    ExportedLetter,
    Filter,
    Letter,
    LetterDetail,
    Page,
    PageQuery,
    Position,
    Source,
)
from geowatch.api.export import dead_letter_lines, new_file
from geowatch.cli.options import request
from geowatch.cli.output import UNKNOWN, print_json, print_table, say
from geowatch.errors import BadInput, NotFound
from geowatch.text import counted, duration, parse_moment, printable

NO_MATCH = "No dead letter matches: `geowatch dlq summary` shows the rules and times of the letters."
_POSITION = re.compile(r"([0-9]{1,9})[:@]([0-9]{1,20}(?:-[0-9]{1,20})?)")
_BARS = "▁▂▃▄▅▆▇█"
_PAGE = 1000
_FOLLOW_PAGE = 100
_FOLLOW_SECONDS = 1
_MAX_FOLLOWED = 10_000
_COLUMNS = ("LETTER", "TIME (UTC)", "RULE", "REPLAYED", "KEY", "REASON")
_CSV_COLUMNS = (
    *("partition", "offset", "time", "rule", "reason", "replayed", "retry_count"),
    *("source_topic", "source_partition", "source_offset", "size", "key", "value"),
)
_CELL_CHARS = 16_000
"""The limit of a CSV cell. It stays under Excel's 32,767 characters, even after quoting."""
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[-=+@\uff1d\uff0b\uff0d\uff20])")
"""Finds the start of a formula. Some locales split cells at semicolons, even inside a quoted cell."""


async def choose_topic(client: Client, topic: str | None) -> str:
    if topic is not None:
        return topic
    names = [found.topic for found in (await client.dead_letter_topics()).topics]
    if not names:
        raise NotFound("The exporter has no dead-letter topic: add [validator] or [[dead_letters.topics]].")
    if len(names) > 1:
        raise BadInput(f"There are several dead-letter topics: choose one with --topic ({', '.join(names)}).")
    return names[0]


def parse_filter(
    rule: str | None, since: str | None, until: str | None, key: str | None, text: str | None
) -> Filter:
    for flag, value in (("--rule", rule), ("--key", key), ("--text", text)):
        if value == "":
            raise BadInput(f"{flag} is empty, which every letter would match: fill it in, or leave it out.")
    now = datetime.now(UTC)
    start, end = (None if time is None else parse_moment(time, now) for time in (since, until))
    return request(Filter, rule=rule, since=start, until=end, key=key, text=text)


def parse_position(text: str) -> Position:
    match = _POSITION.fullmatch(text)
    if match is None:
        raise BadInput(
            f"{printable(text, 60)} is not a letter: write PARTITION:OFFSET, as `dlq list` shows it."
        )
    return Position(partition=int(match[1]), offset=int(match[2]) if match[2].isdigit() else match[2])


def position_text(letter: Letter | Position) -> str:
    return f"{letter.partition}:{letter.offset}"


async def summary(client: Client, topic: str | None, as_json: bool) -> None:
    topic = await choose_topic(client, topic)
    counts = await client.dead_letter_summary(topic)
    for _ in range(20):
        if not counts.counting:
            break
        counts = await client.dead_letter_summary(topic)
    if as_json:
        return print_json(counts)
    total = counts.counted if counts.records is None else counts.records
    part = f"; these are the newest {counts.counted:,}" if counts.counted < total else ""
    say(f"{printable(topic)} holds {counted(total, 'dead letter')}{part}.")
    if counts.rules:
        rows = [
            (series.rule, f"{series.total:,}", f"{series.total / counts.counted:.0%}", _bars(series.counts))
            for series in counts.rules
        ]
        span = duration(len(counts.times) * counts.bucket_seconds)
        print_table(("RULE", ">LETTERS", ">SHARE", f"LAST {span}"), rows)
    return None


async def page(
    client: Client, topic: str | None, wanted: Filter, limit: int, cursor: str | None, as_json: bool
) -> None:
    """Print up to `limit` letters. One request scans a limited number of records, so it may take several."""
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
    """Keep printing new letters, oldest first, as `tail -f` does."""
    topic = await choose_topic(client, topic)
    recent = (await client.dead_letters(topic, PageQuery(**dict(wanted), limit=_PAGE))).records
    seen, fresh = dict.fromkeys(map(position_text, reversed(recent))), recent[:limit]
    while True:
        for letter in reversed(fresh):
            seen[position_text(letter)] = None
            if as_json:
                print_json(letter)
            else:
                say("  ".join(UNKNOWN if cell is None else printable(cell) for cell in _row(letter)))
        sys.stdout.flush()
        seen = dict.fromkeys(list(seen)[-2 * _MAX_FOLLOWED :])
        await asyncio.sleep(_FOLLOW_SECONDS)
        fresh = await _newer(client, topic, wanted, seen)


async def _newer(client: Client, topic: str, wanted: Filter, seen: Container[str]) -> list[Letter]:
    fresh: list[Letter] = []
    cursor = None
    while len(fresh) < _MAX_FOLLOWED:
        found = await client.dead_letters(topic, PageQuery(**dict(wanted), limit=_FOLLOW_PAGE, cursor=cursor))
        unseen = [letter for letter in found.records if position_text(letter) not in seen]
        fresh += unseen
        if (cursor := found.next) is None or len(unseen) < _FOLLOW_PAGE:
            return fresh
    print("Letters arrive faster than they can be listed, so some are skipped.", file=sys.stderr)
    return fresh


async def show(client: Client, topic: str | None, position: Position, as_json: bool) -> None:
    letter = await client.dead_letter(await choose_topic(client, topic), position.partition, position.offset)
    if as_json:
        return print_json(letter)
    source = letter.source
    facts = {
        "Letter": position_text(letter),
        "Time": letter.time and f"{_time(letter.time)} UTC",
        "Rule": letter.rule,
        "Reason": letter.reason,
        "Source": source
        and f"{source.topic}, partition {_or_unknown(source.partition)}, offset {_or_unknown(source.offset)}",
        "Key": letter.key,
        "Size": counted(letter.size, "byte"),
        "Retries": letter.retry_count,
        "Replayed": _replayed(letter),
    }
    if dismissal := letter.dismissed:
        when = f", {_time(dismissal.at)} UTC" if dismissal.at else ""
        facts["Dismissed"] = f"{dismissal.why} ({dismissal.who}{when})"
    for label, fact in facts.items():
        say(f"{label:<9} {printable(_or_unknown(fact))}")
    say("\nHeaders")
    for name, value in letter.headers:
        say(printable(f"  {name}: {_or_unknown(value)}"))
    return say(f"\n{_payload(letter)}")


def _payload(letter: LetterDetail) -> str:
    if letter.withheld:
        return "The key, the payload and other headers need a token with the payloads scope."
    if letter.pointer:
        return "The event was too large to copy: it is only at its source."
    if letter.payload is None:
        return "There is no payload."
    cut = (
        f"\nTruncated: `geowatch dlq export {position_text(letter)}` gives all of it."
        if letter.truncated
        else ""
    )
    problem = f"It cannot be decoded now. {letter.decode_error}\n" if letter.decode_error else ""
    return f"Payload ({letter.encoding or letter.payload_format})\n{problem}{letter.payload}{cut}"


def _row(letter: Letter) -> tuple[str | None, ...]:
    key = letter.key and printable(letter.key, 40)
    time = _time(letter.time) if letter.time else None
    return position_text(letter), time, letter.rule, _replayed(letter), key, letter.reason


def _replayed(letter: Letter) -> str | None:
    if letter.dismissed and not letter.replayed:
        return "dismissed"
    return {True: "yes", False: "no", None: None}[letter.replayed]


def _or_unknown(value: object) -> str:
    return UNKNOWN if value is None else str(value)


def _time(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M:%S}"


def _bars(counts: Sequence[int]) -> str:
    """Draw a sparkline with two buckets per character, so that the table fits 80 columns."""
    pairs = [sum(counts[index : index + 2]) for index in range(0, len(counts), 2)]
    return "".join(_BARS[(count * len(_BARS) - 1) // max(pairs)] if count else "·" for count in pairs)


async def jobs(client: Client, topic: str | None, cancel: str | None, as_json: bool) -> None:
    topic = await choose_topic(client, topic)
    if cancel is not None:
        await client.cancel_replay(topic, cancel)
    found = await client.replays(topic)
    if as_json:
        print_json(found)
    elif not found.jobs:
        say("This exporter has run no replay since it started.")
    else:
        rows = [
            (job.id, f"{job.started_at:%Y-%m-%d %H:%M:%S}", job.who, job.state, job.error or job.summary)
            for job in found.jobs
        ]
        print_table(("JOB", "STARTED (UTC)", "WHO", "STATE", "RESULT"), rows)


class ExportTarget(NamedTuple):
    path: Path | None
    as_csv: bool
    overwrite: bool


async def export(
    client: Client, topic: str | None, which: Filter | Sequence[Position], target: ExportTarget, as_json: bool
) -> None:
    """Write JSON Lines, which keep every byte, or CSV, in which no cell can run as a formula."""
    topic, path, count = await choose_topic(client, topic), target.path, 0
    opened = new_file(path, private=True, overwrite=target.overwrite) if path else None
    with opened or contextlib.nullcontext(sys.stdout.buffer) as file:
        # Excel reads a file as UTF-8 only if it starts with a byte order mark.
        head = (codecs.BOM_UTF8 if path else b"") + csv_line(_CSV_COLUMNS) if target.as_csv else b""
        async for line in dead_letter_lines(client, topic, which):
            row = csv_line(_csv_cells(ExportedLetter.model_validate_json(line))) if target.as_csv else line
            file.write(head + row)
            head, count = b"", count + 1
        file.write(head)
    if path and as_json:
        print_json({"path": str(path), "records": count})
    elif path:
        say(f"Wrote {counted(count, 'dead letter')} to {printable(str(path))}.")


def csv_line(cells: Iterable[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(map(_safe_cell, cells))
    return line.getvalue().encode()


def _safe_cell(cell: object) -> str:
    text = "" if cell is None else printable(cell if isinstance(cell, bytes) else str(cell), _CELL_CHARS)
    return _FORMULA.sub(r"\1'", text)


def _csv_cells(letter: ExportedLetter) -> tuple[object, ...]:
    source = letter.source or Source(topic=None, partition=None, offset=None)
    key, value = (encoded and b64decode(encoded) for encoded in (letter.key_base64, letter.value_base64))
    time = letter.time and letter.time.isoformat(timespec="milliseconds")
    failure = letter.rule, letter.reason, letter.replayed, letter.retry_count
    origin = source.topic, source.partition, source.offset
    return letter.partition, letter.offset, time, *failure, *origin, letter.size, key, letter.decoded or value
