"""The models for dead letters, replays and dismissals."""

from base64 import b64decode
from datetime import datetime
from typing import Literal, Self

from pydantic import AwareDatetime, ConfigDict, Field, field_validator, model_validator

from geowatch.api.model import Reason, Reply, Request
from geowatch.api.repairs import MAX_REPAIRS, ProposedRepair, Repair, RepairExample

Offset = int | str
"""A record's offset: a number on Kafka, or an entry id on Redis."""


class DeadLetterTopic(Reply):
    topic: str
    records: int | None
    destinations: list[str] = []
    """The topics to which a replay may send these dead letters."""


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
    """The number of records that the counts cover, starting from the newest."""
    times: list[datetime]
    """The start time of each bucket in a rule's `counts`, oldest first."""
    rules: list[RuleSeries]
    """The counts of each rule, most frequent rule first."""
    bucket_seconds: int = 60
    counting: bool = False
    """True while older dead letters are still being counted. Repeat the request for more."""


class Source(Reply):
    topic: str | None
    partition: int | None
    offset: Offset | None


class Dismissal(Reply):
    """Who decided that a dead letter needs no replay, when, and why."""

    who: str
    at: datetime | None
    why: str


class Letter(Reply):
    """One dead letter. `rule` is the rule that failed, and `source` is where the event was read."""

    partition: int
    offset: Offset
    time: datetime | None = None
    rule: str | None
    reason: str | None
    """Why the event failed.

    A reason can quote the event, so without the `payloads` scope this only describes the rule.
    """
    replayed: bool | None
    key: str | None = None
    """The record's key. It needs the `payloads` scope."""
    size: int = 0
    retry_count: int = 0
    source: Source | None = None
    pointer: bool = False
    """True if the event was too large to copy, so that the letter only points at its source."""
    dismissed: Dismissal | None = None


class Page(Reply):
    records: list[Letter]
    next: str | None
    """The cursor of the next page, or null at the end. A filtered page can be empty and still have one."""
    scanned: int = 0


class LetterDetail(Letter):
    headers: list[tuple[str, str | None]]
    payload: str | None
    """The value as indented JSON, as text, or as a hex dump: see `payload_format`."""
    payload_format: Literal["json", "text", "hex"] | None
    truncated: bool = False
    withheld: bool = False
    """True if the payload and most headers are omitted because the `payloads` scope is missing."""
    encoding: str | None = None
    """The format and schema of a value that has a schema. `payload` is then the decoded value."""
    decode_error: str | None = None
    """Why the value could not be decoded now, such as a registry that is down."""


class Filter(Request):
    rule: str | None = Field(default=None, max_length=300)
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None
    """Match only dead letters before this time."""
    key: str | None = Field(default=None, max_length=1000)
    """Match this exact key. An H3 cell matches in any spelling, and also matches its salted keys."""
    text: str | None = Field(default=None, max_length=1000)
    """Match this text in the key, the value or a header's value, ignoring case."""


class PageQuery(Filter):
    limit: int = Field(default=100, ge=1, le=1000)
    cursor: str | None = None


class ExportedLetter(Letter):
    """A complete record. Key, value and header values are in base64, so that no byte is lost."""

    key_base64: str | None
    value_base64: str | None
    headers_base64: list[tuple[str, str | None]]
    decoded: str | None = None
    """A value that has a schema, decoded to JSON text."""
    decode_error: str | None = None
    """Why the value could not be decoded now, such as a registry that is down."""


class ExportPage(Reply):
    records: list[ExportedLetter]
    next: str | None


class Position(Request):
    """Identifies one dead letter. Other fields are ignored, so you can pass a record from a page."""

    model_config = ConfigDict(extra="ignore")

    partition: int = Field(ge=0)
    offset: Offset


class Replacement(Request):
    """A new value for the event of one dead letter. Give either `value_base64` or `decoded`."""

    partition: int = Field(ge=0)
    offset: Offset
    value_base64: str | None = None
    """The bytes to send."""
    decoded: str | None = None
    """JSON text, which the exporter encodes with the schema of the letter's own value."""

    @field_validator("value_base64")
    @classmethod
    def _is_base64(cls, text: str | None) -> str | None:
        b64decode(text or "", validate=True)
        return text

    @model_validator(mode="after")
    def _one_value(self) -> Self:
        if (self.value_base64 is None) == (self.decoded is None):
            raise ValueError("give either value_base64 or decoded")
        return self


class ReplayRequest(Filter):
    records: list[Position] | None = Field(default=None, max_length=10_000)
    dry_run: bool = False
    include_failing: bool = False
    """Also send dead letters that are still invalid, or that cannot be checked."""
    force: bool = False
    """Also send dead letters that were replayed or dismissed before."""
    rate: float | None = Field(default=None, ge=0.1)
    """A limit in records per second. It applies only if it is below the configured rate."""
    why: Reason | None = None
    repairs: list[Repair] | None = Field(default=None, max_length=MAX_REPAIRS)
    """Changes to make to each event, in this order. `rename` and `set` need the `payloads` scope."""
    replacements: list[Replacement] | None = Field(default=None, max_length=10_000)
    """New values for some of the letters in `records`. They need the `payloads` scope."""

    @model_validator(mode="after")
    def _replaces_chosen_letters(self) -> Self:
        chosen = {(record.partition, str(record.offset)) for record in self.records or ()}
        if any((new.partition, str(new.offset)) not in chosen for new in self.replacements or ()):
            raise ValueError("every letter in replacements must also be in records")
        return self


class DismissRequest(Filter):
    """Marks dead letters as needing no replay. They stay in their topic."""

    records: list[Position] | None = Field(default=None, max_length=10_000)
    dry_run: bool = False
    why: Reason = Field(pattern=r"\S")
    """The reason, which is shown with each of the letters."""


class Job(Reply):
    """One replay or dismissal. Of the `matched` dead letters, `would_pass` are now valid."""

    id: str
    topic: str
    state: Literal["running", "done", "cancelled", "failed"]
    dry_run: bool
    who: str
    started_at: datetime
    progress: float = 0
    """How much of the replay is done, 0 to 1."""
    matched: int = 0
    would_pass: int = 0
    sent: int = 0
    """The number of dead letters sent. In a dry run, the number that would be sent."""
    skipped: dict[str, int] = {}
    """The number of dead letters that were not sent, by cause."""
    oldest: datetime | None = None
    newest: datetime | None = None
    slowed: bool = False
    summary: str = ""
    error: str | None = None
    destinations: list[str] = []
    waiting: bool = False
    """True while the job waits for another exporter's replay of this topic to end."""
    refused: list[Position] = []
    """The first dead letters that the destination topic refused."""
    why: str | None = None
    action: str = "replay"
    """`replay` or `dismiss`."""
    dismissed: int = 0
    """The number of dead letters dismissed. In a dry run, the number that would be."""
    repairs: list[Repair] = []
    repaired: int = 0
    """How many of the `sent` events were changed."""
    proposals: list[ProposedRepair] = []
    """After a dry run without repairs: repairs that would make failing letters valid, the best first."""
    example: RepairExample | None = None
    """In a dry run with repairs: one event before and after. It needs the `payloads` scope."""
    unrepairable_reason: str | None = None
    """Why the first `unrepairable` letter could not be repaired. It needs the `payloads` scope."""


class Jobs(Reply):
    jobs: list[Job]
