"""Where the reader is in a dead-letter topic."""

from dataclasses import dataclass, field, replace

from geowatch.api.client import Client
from geowatch.api.deadletters import Filter, Page, PageQuery

PAGE = 100
SCANS = 5
"""A filtered scan stops at its budget. Go on this many times before asking the reader."""


@dataclass(frozen=True)
class PagePosition:
    topic: str | None = None
    typed: str = ""
    filter: Filter = field(default_factory=Filter)
    cursors: tuple[str, ...] = ()
    """One for each page turned."""

    def older(self, page: Page) -> "PagePosition":
        return replace(self, cursors=(*self.cursors, page.next)) if page.next else self

    def newer(self) -> "PagePosition":
        return replace(self, cursors=self.cursors[:-1])

    def newest(self) -> "PagePosition":
        return replace(self, cursors=())


async def read_page(client: Client, topic: str, place: PagePosition) -> Page:
    cursor, scanned = place.cursors[-1] if place.cursors else None, 0
    for _ in range(SCANS):
        page = await client.dead_letters(
            topic, PageQuery(**place.filter.model_dump(), limit=PAGE, cursor=cursor)
        )
        cursor, scanned = page.next, scanned + page.scanned
        if page.records or cursor is None:
            break
    return page.model_copy(update={"scanned": scanned})


def why_empty(place: PagePosition, page: Page | None) -> str:
    if page and page.next:
        return f"No match among the {page.scanned:,} scanned. Press ] to search further back."
    if place.cursors:
        return "There are no older ones. Press [ to go back."
    return "Nothing matches the filter: esc clears it." if place.typed else "There are no dead letters."
