"""Dead letters, and jobs that replay them."""

from datetime import datetime
from typing import Literal

from pydantic import AwareDatetime, ConfigDict, Field

from geowatch.api.model import Reason, Reply, Request

Offset = int | str
"""As the broker spells it: a number on Kafka, an entry id on Redis."""


class DeadLetterTopic(Reply):
    topic: str
    records: int | None
    destinations: list[str] = []
    """Where a replay may send its letters."""


class DeadLetterTopics(Reply):
    topics: list[DeadLetterTopic]


class RuleSeries(Reply):
    rule: str
    total: int
    counts: list[int]


class Summary(Reply):
    topic: str
    records: int | None
    counted: int
    """How many of the newest records the counts cover."""
    times: list[datetime]
    """The start of each bucket of `counts`, oldest first."""
    rules: list[RuleSeries]
    """The most frequent first."""
    bucket_seconds: int = 60
    counting: bool = False
    """Older letters are still being counted: ask again."""


class Source(Reply):
    topic: str | None
    partition: int | None
    offset: Offset | None


class Letter(Reply):
    partition: int
    offset: Offset
    time: datetime | None = None
    rule: str | None
    reason: str | None
    """Reasons quote events, so without the `payloads` scope this only says what the rule is about."""
    replayed: bool | None
    key: str | None = None
    """Only for callers with the `payloads` scope."""
    size: int = 0
    retry_count: int = 0
    source: Source | None = None
    pointer: bool = False
    """The event was too large to copy: the letter only points at its source."""


class Page(Reply):
    records: list[Letter]
    next: str | None
    """The cursor to go on from; a filtered page can be empty and still have one."""
    scanned: int = 0


class LetterDetail(Letter):
    headers: list[tuple[str, str | None]]
    payload: str | None
    """Pretty JSON, else text, else a hex dump."""
    payload_format: Literal["json", "text", "hex"] | None
    truncated: bool = False
    withheld: bool = False
    """The caller lacks the `payloads` scope, so the payload and most headers are left out."""


class Filter(Request):
    rule: str | None = Field(default=None, max_length=300)
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None
    """Exclusive."""
    key: str | None = Field(default=None, max_length=1000)
    """A whole key; a cell also matches its salted keys."""
    text: str | None = Field(default=None, max_length=1000)
    """Anywhere in the key, the value or a header's value, in any case."""


class PageQuery(Filter):
    limit: int = Field(default=100, ge=1, le=1000)
    cursor: str | None = None


class ExportedLetter(Letter):
    """A whole record, in base64, so that no byte is lost."""

    key_base64: str | None
    value_base64: str | None
    headers_base64: list[tuple[str, str | None]]


class ExportPage(Reply):
    records: list[ExportedLetter]
    next: str | None


class Position(Request):
    """Other fields are ignored, so a record of a page can be passed as it came."""

    model_config = ConfigDict(extra="ignore")

    partition: int = Field(ge=0)
    offset: Offset


class ReplayRequest(Filter):
    records: list[Position] | None = Field(default=None, max_length=10_000)
    dry_run: bool = False
    include_failing: bool = False
    """Also send those that would not pass, or cannot be checked."""
    force: bool = False
    """Also send those that were replayed before."""
    rate: float | None = Field(default=None, ge=0.1)
    """Records a second, where that is less than the configured rate."""
    why: Reason | None = None


class Job(Reply):
    id: str
    topic: str
    state: Literal["running", "done", "cancelled", "failed"]
    dry_run: bool
    who: str
    started_at: datetime
    progress: float = 0
    """0 to 1."""
    matched: int = 0
    would_pass: int = 0
    sent: int = 0
    """In a dry run, how many would be sent."""
    skipped: dict[str, int] = {}
    """By cause."""
    oldest: datetime | None = None
    newest: datetime | None = None
    slowed: bool = False
    summary: str = ""
    error: str | None = None
    destinations: list[str] = []
    waiting: bool = False
    """Another exporter is replaying this topic, and this job's turn comes after it."""
    refused: list[Position] = []
    """The first letters that their destination would not take."""
    why: str | None = None


class Jobs(Reply):
    jobs: list[Job]
