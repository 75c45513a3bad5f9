"""Rates from the workers' counts, and the validator's state as the API gives it."""

import time
from collections import deque
from itertools import pairwise
from typing import NamedTuple

from exporter.validator.crew import Crew
from exporter.validator.layer import LayerKeeper
from exporter.validator.refusals import REFUSED
from exporter.validator.settings import ValidatorSettings
from exporter.validator.tally import Tally
from geowatch.api.validator import Layer, RuleCount, ValidatorState, Worker
from geowatch.validation.rules import RULES

MARK_SECONDS = 2
HISTORY_MARKS = 121
RATE_MARKS = 6


class Mark(NamedTuple):
    """The counts at one moment."""

    at: float
    tally: Tally
    events_by_worker: dict[int, int]


class History:
    def __init__(self) -> None:
        self._marks: deque[Mark] = deque(maxlen=HISTORY_MARKS)

    def mark(self, crew: Crew) -> None:
        by_worker = {post.number: post.tally.events for post in crew.posts}
        self._marks.append(Mark(time.monotonic(), crew.tally, by_worker))

    @property
    def recent(self) -> Tally:
        """What was counted over the span that rates are measured on."""
        return self._marks[-1].tally - self._earlier.tally if self._marks else Tally()

    def rate(self, recent_count: int) -> float | None:
        return recent_count / (self._marks[-1].at - self._earlier.at) if len(self._marks) > 1 else None

    def worker_rate(self, number: int) -> float | None:
        if not self._marks or (events := self._marks[-1].events_by_worker.get(number)) is None:
            return None
        return self.rate(max(0, events - self._earlier.events_by_worker.get(number, 0)))

    def rates(self) -> tuple[list[float], list[float]]:
        """Of all events and of the rejected, oldest first."""
        steps = list(pairwise(self._marks))
        return (
            [round((b.tally.events - a.tally.events) / (b.at - a.at), 2) for a, b in steps],
            [round((b.tally.rejected - a.tally.rejected) / (b.at - a.at), 2) for a, b in steps],
        )

    @property
    def _earlier(self) -> Mark:
        return self._marks[-min(RATE_MARKS, len(self._marks))]


def pause_reason(crew: Crew, keeper: LayerKeeper) -> str | None:
    if keeper.refused and not keeper.trusted:
        return keeper.error
    return next((post.error for post in crew.posts if post.state == "paused"), None)


def layer_state(keeper: LayerKeeper) -> Layer | None:
    edition = keeper.edition
    if edition.source is None and keeper.error is None:
        return None
    return Layer(
        source=edition.source.name if edition.source else "none",
        areas=len(edition.areas or ()),
        age_seconds=time.monotonic() - edition.read_at if edition.source else 0,
        error=keeper.error,
        refused=keeper.refused,
    )


def validator_state(
    settings: ValidatorSettings, crew: Crew, keeper: LayerKeeper, history: History
) -> ValidatorState:
    total, recent = crew.tally, history.recent
    rates, rejected_rates = history.rates()
    reason = pause_reason(crew, keeper)
    return ValidatorState(
        input_topic=settings.input_topic,
        output_topic=settings.output_topic,
        dlq_topic=settings.dlq_topic,
        group=settings.reading_group,
        shadow=settings.shadow,
        rekey=settings.rekey,
        paused=reason is not None,
        pause_reason=reason,
        valid=total.valid,
        rejected=total.rejected,
        rekeyed=total.rekeyed,
        rate=history.rate(recent.events) if crew.posts else None,
        rejected_share=recent.rejected / recent.events if recent.events else None,
        latency_p50=recent.latency(0.5),
        latency_p99=recent.latency(0.99),
        delivery_errors=total.delivery_errors,
        rate_history=rates,
        rejected_rate_history=rejected_rates,
        rules=_rules(settings, total, history),
        workers=_workers(crew, history),
        layer=layer_state(keeper),
    )


def _rules(settings: ValidatorSettings, total: Tally, history: History) -> list[RuleCount]:
    recent = history.recent
    failed, lately = total.rejections + total.warnings, recent.rejections + recent.warnings
    return [
        RuleCount(rule=rule, mode=settings.mode(rule), total=failed[rule], rate=history.rate(lately[rule]))
        for rule in (*RULES, *([REFUSED] if failed[REFUSED] else []))
    ]


def _workers(crew: Crew, history: History) -> list[Worker]:
    return [
        Worker(
            number=post.number,
            pid=post.pid,
            state=post.state,
            restarts=post.restarts,
            rate=history.worker_rate(post.number),
            error=post.error,
            salted_version=post.salted_version,
        )
        for post in crew.posts
    ]
