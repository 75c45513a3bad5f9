"""Counts what a replay or a dismissal has done so far, and writes its summary."""

import time
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum

from exporter.deadletters.letter import to_datetime
from geowatch.api.deadletters import Job, Position
from geowatch.api.repairs import ProposedRepair, RepairExample
from geowatch.text import counted, duration, printable

MAX_REFUSED = 100


class Skip(StrEnum):
    ALREADY_REPLAYED = "already_replayed"
    DUPLICATE = "duplicate"
    STILL_FAILING = "still_failing"
    UNCHECKED = "unchecked"
    RETRY_LIMIT = "retry_limit"
    NO_DESTINATION = "no_destination"
    SOURCE_GONE = "source_gone"
    REFUSED = "refused"
    NOT_FOUND = "not_found"
    EXPIRED = "expired"
    DISMISSED = "dismissed"
    UNREPAIRABLE = "unrepairable"


_SKIP_TEXTS = {
    Skip.ALREADY_REPLAYED: "replayed before",
    Skip.DUPLICATE: "about the same event as another letter",
    Skip.STILL_FAILING: "still failing",
    Skip.UNCHECKED: "failed for a cause that cannot be checked here (include failing letters to send them)",
    Skip.RETRY_LIMIT: "at the retry limit",
    Skip.NO_DESTINATION: "without a configured destination (set sources or retry_topic)",
    Skip.SOURCE_GONE: "pointing at an event that is gone or cannot be read",
    Skip.REFUSED: "refused by the destination",
    Skip.NOT_FOUND: "no longer in the topic",
    Skip.EXPIRED: "deleted from the topic before the job could read them (check its retention)",
    Skip.DISMISSED: "dismissed before",
    Skip.UNREPAIRABLE: "could not be repaired",
}


@dataclass
class ReplayReport:
    total: int = 0
    scanned: int = 0
    matched: int = 0
    would_pass: int = 0
    sent: int = 0
    repaired: int = 0
    dismissed: int = 0
    skipped: Counter[Skip] = field(default_factory=Counter)
    destinations: set[str] = field(default_factory=set)
    refused: list[Position] = field(default_factory=list)
    oldest_ms: int | None = None
    newest_ms: int | None = None
    waiting: bool = False
    slowed: bool = False
    unwatched: set[str] = field(default_factory=set)
    """Destinations whose lag the monitor does not know."""
    ledger: str = ""
    """The ledger's topic."""
    ledger_expires: bool = False
    ledger_missing: bool = False
    lost_replays: int = 0
    """Letters that were replayed before, according to a ledger topic that has been deleted."""
    filtered: bool = False
    proposals: list[ProposedRepair] = field(default_factory=list)
    example: RepairExample | None = None
    unrepairable_reason: str | None = None

    def count_sent(self, destination: str, event_ms: int | None, *, repaired: bool) -> None:
        self.sent += 1
        self.repaired += repaired
        self.destinations.add(destination)
        if event_ms is not None:
            self.oldest_ms = event_ms if self.oldest_ms is None else min(self.oldest_ms, event_ms)
            self.newest_ms = max(self.newest_ms or 0, event_ms)

    def count_refused(self, position: Position) -> None:
        self.skipped[Skip.REFUSED] += 1
        if len(self.refused) < MAX_REFUSED:
            self.refused.append(position)

    def count_unrepairable(self, reason: str | None) -> None:
        self.skipped[Skip.UNREPAIRABLE] += 1
        self.unrepairable_reason = self.unrepairable_reason or (reason and printable(reason, 500))

    def fill(self, job: Job) -> Job:
        running = job.state == "running"
        figures = {
            "progress": 1.0 if job.state == "done" else min(self.scanned / max(self.total, 1), 0.99),
            "matched": self.matched,
            "would_pass": self.would_pass,
            "sent": self.sent,
            "repaired": self.repaired,
            "dismissed": self.dismissed,
            "proposals": self.proposals,
            "example": self.example,
            "unrepairable_reason": self.unrepairable_reason,
            "skipped": {cause.value: count for cause, count in self.skipped.most_common() if count},
            "oldest": to_datetime(self.oldest_ms),
            "newest": to_datetime(self.newest_ms),
            "slowed": running and self.slowed,
            "waiting": running and self.waiting,
            "destinations": sorted(self.destinations),
            "refused": list(self.refused),
            "summary": " ".join(filter(None, [self._state(job), *self._sentences(job)])),
        }
        return job.model_copy(update=figures)

    def _state(self, job: Job) -> str:
        if job.state != "running":
            return {"done": "", "cancelled": "Cancelled.", "failed": "Failed."}[job.state]
        if self.waiting:
            return "Waiting for another exporter's replay of this topic."
        return "Slowed down, as the destination's lag grows." if self.slowed else ""

    def _sentences(self, job: Job) -> list[str]:
        to = f" to {', '.join(sorted(self.destinations))}" if self.destinations else ""
        letters, dry_run = counted(self.matched, "letter"), job.dry_run
        if job.action == "dismiss":
            sentences = [f"{'Would dismiss' if dry_run else 'Dismissed'} {self.dismissed:,} of {letters}."]
        elif dry_run:
            sentences = [
                f"Of {letters}, {self.would_pass:,} would now pass and {self.sent:,} would be sent{to}."
            ]
        else:
            sentences = [f"Sent {self.sent:,} of {letters}{to}."]
        if dry_run and self.sent:
            sentences.append(f"They {self._ages()}will arrive out of order, after newer events.")
        if self.repaired:
            sentences.append(f"{'Would repair' if dry_run else 'Repaired'} {self.repaired:,} of them.")
        if causes := [
            f"{count:,} {_SKIP_TEXTS[cause]}" for cause, count in self.skipped.most_common() if count
        ]:
            sentences.append(f"Skipped: {'; '.join(causes)}.")
        if unwatched := sorted(self.unwatched & self.destinations):
            sentences.append(
                f"The lag of {', '.join(unwatched)} is not watched, so the replay cannot slow down for it."
            )
        if self.skipped[Skip.EXPIRED] and self.filtered:
            sentences.append("Some of the deleted letters may not have matched the filter.")
        return sentences + self._ledger_warnings(dry_run)

    def _ledger_warnings(self, dry_run: bool) -> list[str]:
        warnings = []
        if self.lost_replays:
            remedy = "`geowatch dlq replay` records them again." if dry_run else "They are recorded again."
            warnings.append(
                f"Warning: the ledger {self.ledger} was deleted, and its record of replays is gone. "
                f"Only this exporter's memory held the replay of {self.lost_replays:,} of these letters. "
                + remedy
            )
        elif self.ledger_missing and self.sent:
            warnings.append(f"No earlier replay is on record: the ledger {self.ledger} did not exist.")
        if self.ledger_expires:
            warnings.append(
                f"Retention can delete from {self.ledger}, and replayed letters could then be sent "
                "again: set its cleanup.policy to compact."
            )
        return warnings

    def _ages(self) -> str:
        if self.oldest_ms is None or self.newest_ms is None:
            return ""
        ages = (duration(max(time.time() - ms / 1000, 0)) for ms in (self.newest_ms, self.oldest_ms))
        return f"are {' to '.join(dict.fromkeys(ages))} old and "
