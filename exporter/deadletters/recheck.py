"""Checks the events of dead letters by today's rules, before a replay sends them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

from exporter.deadletters.letter import DeadLetter, LetterId
from geowatch.brokers import Record
from geowatch.config.rules import LIMIT, OUTSIDE, RULES
from geowatch.config.validator import ValidatorSettings
from geowatch.deadletters.reading import exceeded_setting
from geowatch.validation.checker import Checker


class ReplayRecord(NamedTuple):
    """An event that a replay will send, with its letter and its destination topic."""

    letter: DeadLetter
    identity: LetterId
    event: Record
    """The event with only its own headers."""
    destination: str
    repairs: tuple[str, ...] = ()
    """The names of the repairs that changed the event."""
    original: Record | None = None
    """The event before them."""

    def changed(self, key: bytes | None, value: bytes, repairs: Sequence[str]) -> Self:
        event = Record(0, None, key, value, self.event.headers)
        return self._replace(
            event=event, repairs=(*self.repairs, *repairs), original=self.original or self.event
        )

    @property
    def key_changed(self) -> bool:
        return self.original is not None and self.original.key != self.event.key


Status = Literal["valid", "invalid", "other_cause", "unknown", "unrepairable"]
"""`other_cause` is a valid event whose letter the rules did not cause. `unknown` could not be checked."""


class Checked(NamedTuple):
    record: ReplayRecord
    status: Status
    reason: str | None = None
    """Why the event is invalid or unrepairable."""
    unmoved: ReplayRecord | None = None
    """For an event that is still invalid after a repair has moved it: the same without the move."""

    @property
    def is_known_valid(self) -> bool:
        return self.status in ("valid", "other_cause")


class Recheck:
    def __init__(self, settings: ValidatorSettings | None, checker: Checker | None) -> None:
        self._settings, self._checker = settings, checker
        self.has_areas = checker is not None and checker.areas is not None

    def __call__(self, records: Sequence[ReplayRecord]) -> list[Checked]:
        results = [_without_check(record) for record in records]
        if self._settings is None or self._checker is None:
            return results
        checkable = [
            index
            for index, (letter, *_) in enumerate(records)
            if letter.why.writer == "geowatch"
            and letter.why.topic == self._settings.input_topic
            and not letter.stopped_workers
        ]
        events = [records[index].event for index in checkable]
        outcomes = self._checker.check([event.value for event in events], [event.headers for event in events])
        # An exporter without workers may lack the areas that the validating exporter has.
        areas_unknown = not self.has_areas and self._settings.workers == 0
        for index, failure in zip(checkable, outcomes.failures, strict=True):
            record = records[index]
            if failure is not None:
                results[index] = Checked(record, "invalid", failure.reason)
            elif not (record.letter.rule == OUTSIDE and areas_unknown):
                results[index] = Checked(
                    record, "valid" if _caused_by_rules(record.letter) else "other_cause"
                )
        return results


def _without_check(record: ReplayRecord) -> Checked:
    if record.letter.stopped_workers and not record.repairs:
        return Checked(record, "invalid", "checking this event stopped the validator's workers")
    return Checked(record, "unknown")


def _caused_by_rules(letter: DeadLetter) -> bool:
    if letter.rule == LIMIT:
        return exceeded_setting(letter.why) is not None
    return letter.rule in RULES
