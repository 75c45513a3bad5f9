"""Parses the dead-letter filter (`rule:STR_AOI_001 since:15m some words`), and reads pages that match."""

import re
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from pydantic import ValidationError

from geowatch.api.client import Client
from geowatch.api.deadletters import Filter, Page, PageQuery
from geowatch.errors import BadInput
from geowatch.text import parse_moment
from geowatch.tui.draw.rows import NO_MATCH

HINT = "rule:STR_AOI_001  since:15m  until:03:00  key:CELL  or any text"

_TERM = re.compile(r'(?<!\S)(rule|since|until|key):(?:"((?:[^"\\]|\\.)*)"|(\S*))')
_CLOCK = re.compile(r"\d\d:\d\d(:\d\d)?")
PAGE_SIZE = 100
MAX_SCANS = 5
"""The exporter limits each filtered scan. Try this many scans before asking the user to continue."""


def parse_filter(text: str, now: datetime) -> Filter:
    fields: dict[str, object] = {"text": _TERM.sub("", text).strip() or None}
    for name, quoted, bare in _TERM.findall(text):
        value = re.sub(r"\\(.)", r"\1", quoted) or bare
        if not value or name in fields:
            raise BadInput(f"The filter needs exactly one value for {name}. Example: {HINT}.")
        fields[name] = _time(value, now) if name in ("since", "until") else value
    try:
        return Filter.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"The filter is invalid: {first['msg']}.") from None


def with_rule(text: str, rule: str | None) -> str:
    """Replace the rule in a typed filter. `None` removes it."""
    rest = _TERM.sub(lambda term: "" if term[1] == "rule" else term[0], text).strip()
    if rule is None:
        return rest
    escaped = re.sub(r'(["\\])', r"\\\1", rule)
    return (f"rule:{rule} {rest}" if re.fullmatch(r'[^\s"]+', rule) else f'rule:"{escaped}" {rest}').strip()


def _time(value: str, now: datetime) -> datetime:
    """Parse a time. A time of day without a date means its latest occurrence."""
    if not _CLOCK.fullmatch(value):
        return parse_moment(value, now)
    today = parse_moment(f"{now:%Y-%m-%d}T{value}", now)
    return today if today <= now else today - timedelta(days=1)


@dataclass(frozen=True)
class PagePosition:
    """The topic, filter and page that the Dead letters view shows."""

    topic: str | None = None
    typed: str = ""
    filter: Filter = field(default_factory=Filter)
    cursors: tuple[str, ...] = ()
    """One cursor for each page after the first."""

    def older(self, page: Page) -> "PagePosition":
        return replace(self, cursors=(*self.cursors, page.next)) if page.next else self

    def newer(self) -> "PagePosition":
        return replace(self, cursors=self.cursors[:-1])

    def newest(self) -> "PagePosition":
        return replace(self, cursors=())


async def read_page(client: Client, topic: str, paging: PagePosition) -> Page:
    cursor, scanned = paging.cursors[-1] if paging.cursors else None, 0
    for _ in range(MAX_SCANS):
        page = await client.dead_letters(
            topic, PageQuery(**paging.filter.model_dump(), limit=PAGE_SIZE, cursor=cursor)
        )
        cursor, scanned = page.next, scanned + page.scanned
        if page.records or cursor is None:
            break
    return page.model_copy(update={"scanned": scanned})


def why_empty(paging: PagePosition, page: Page | None) -> str:
    if page and page.next:
        return f"No match in {page.scanned:,} dead letters. Press ] to search older ones."
    if paging.cursors:
        return "There are no older dead letters. Press [ to go back."
    return NO_MATCH if paging.typed else "There are no dead letters."
