"""Whether a letter's event would pass today, where that can be known."""

from collections.abc import Sequence

from exporter.deadletters.letter import DeadLetter
from exporter.validator.settings import ValidatorSettings
from geowatch.brokers import Record
from geowatch.validation.checker import Checker
from geowatch.validation.rules import LIMIT, OUTSIDE, RULES

_LIMIT_SETTINGS = ("(max_bytes)", "(max_depth)", "(max_vertices)")
"""How a reason ends when the limit was the rules' own, and not a topic's."""


class Recheck:
    def __init__(self, settings: ValidatorSettings | None, checker: Checker | None) -> None:
        self._settings, self._checker = settings, checker

    def __call__(self, cases: Sequence[tuple[DeadLetter, Record]]) -> list[bool | None]:
        """None where passing the rules would say nothing about why the letter was written."""
        verdicts: list[bool | None] = [None] * len(cases)
        if self._settings is None or self._checker is None:
            return verdicts
        ours = [
            index
            for index, (letter, _) in enumerate(cases)
            if letter.why.writer == "geowatch" and letter.why.topic == self._settings.input_topic
        ]
        outcomes = self._checker.check([cases[index][1].value for index in ours])
        # With no workers here, a missing layer may only mean that it is configured elsewhere.
        blind = self._checker.areas is None and self._settings.workers == 0
        for index, failure in zip(ours, outcomes.failures, strict=True):
            if failure is not None:
                verdicts[index] = False
            elif _judged_by_the_rules(cases[index][0], without_areas=blind):
                verdicts[index] = True
        return verdicts


def _judged_by_the_rules(letter: DeadLetter, *, without_areas: bool) -> bool:
    if letter.rule == LIMIT:
        return (letter.why.reason or "").endswith(_LIMIT_SETTINGS)
    return letter.rule in RULES and not (letter.rule == OUTSIDE and without_areas)
