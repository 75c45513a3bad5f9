"""Rates from the workers' counts, and the validator's state as the API gives it."""

import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple, get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from exporter.validator.messages import LATENCY_BOUNDS, State, WorkerCounts
from exporter.validator.supervisor.areas import AreasReloader
from exporter.validator.supervisor.pool import WorkerPool
from exporter.validator.worker.output import REFUSED
from geowatch.api.validator import Layer, RuleCount, ValidatorState, Worker
from geowatch.config.rules import RULES
from geowatch.config.validator import ValidatorSettings

MARK_SECONDS = 2
HISTORY_MARKS = 121
RATE_MARKS = 6


class CountsAtTime(NamedTuple):
    """The counts at one moment."""

    at: float
    tally: WorkerCounts
    events_by_worker: dict[int, int]


class CountHistory:
    def __init__(self) -> None:
        self._marks: deque[CountsAtTime] = deque(maxlen=HISTORY_MARKS)

    def mark(self, crew: WorkerPool) -> None:
        by_worker = {post.number: post.tally.events for post in crew.posts}
        self._marks.append(CountsAtTime(time.monotonic(), crew.tally, by_worker))

    @property
    def recent(self) -> WorkerCounts:
        """What was counted over the span that rates are measured on."""
        return self._marks[-1].tally - self._earlier.tally if self._marks else WorkerCounts()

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
    def _earlier(self) -> CountsAtTime:
        return self._marks[-min(RATE_MARKS, len(self._marks))]


def pause_reason(crew: WorkerPool, keeper: AreasReloader) -> str | None:
    if keeper.refused and not keeper.trusted:
        return keeper.error
    return next((post.error for post in crew.posts if post.state == "paused"), None)


def layer_state(keeper: AreasReloader) -> Layer | None:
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
    settings: ValidatorSettings, crew: WorkerPool, keeper: AreasReloader, history: CountHistory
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


def _rules(settings: ValidatorSettings, total: WorkerCounts, history: CountHistory) -> list[RuleCount]:
    recent = history.recent
    failed, lately = total.rejections + total.warnings, recent.rejections + recent.warnings
    return [
        RuleCount(rule=rule, mode=settings.mode(rule), total=failed[rule], rate=history.rate(lately[rule]))
        for rule in (*RULES, *([REFUSED] if failed[REFUSED] else []))
    ]


def _workers(crew: WorkerPool, history: CountHistory) -> list[Worker]:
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


PREFIX = "spatial_validator_"


def validator_metrics(
    settings: ValidatorSettings, crew: WorkerPool, keeper: AreasReloader
) -> Iterator[Metric]:
    yield from _outcomes(crew.tally)
    yield _counter("restarts", "Workers that died or fell silent, and were started again.", crew.restarts)
    states = Counter(post.state for post in crew.posts)
    workers = GaugeMetricFamily(f"{PREFIX}workers", "Worker processes, by state.", labels=["state"])
    for state in get_args(State):
        workers.add_metric([state], states[state])
    yield workers
    paused = pause_reason(crew, keeper) is not None
    yield _gauge("paused", "1 while the breaker, or a refused first layer, holds events back.", paused)
    yield _gauge("shadow", "1 when outcomes are only counted.", settings.shadow)
    if (layer := layer_state(keeper)) is not None:
        yield _gauge("layer_age_seconds", "Time since the areas in use were read.", layer.age_seconds)
        yield _gauge("layer_areas", "Areas in the layer in use.", layer.areas)
        stale = layer.refused or (keeper.trusted and layer.error is not None)
        yield _gauge("layer_stale", "1 while the last refresh has failed or was refused.", stale)
        yield _gauge("layer_refused", "1 while the guard keeps the file's areas out.", layer.refused)
        yield _counter("layer_refresh_failures", "Refreshes that failed or were refused.", keeper.failures)


def _outcomes(tally: WorkerCounts) -> Iterator[Metric]:
    """Every rule has its series from the start, or `increase()` would miss its first failures."""
    outcomes = {"valid": tally.valid, "rejected": tally.rejected}
    rejections = {rule: tally.rejections[rule] for rule in (*RULES, REFUSED)}
    warnings = {rule: tally.warnings[rule] for rule in RULES}
    partitions = dict(sorted(tally.partition_rejections.items()))
    yield _counters("events", "Events whose outcome is written and committed.", "outcome", outcomes)
    yield _counters("rejections", "Rejected events, by the first rule that failed.", "rule", rejections)
    yield _counters("warnings", "Failures of rules that only warn.", "rule", warnings)
    yield _counters("partition_rejections", "Rejected events, by input partition.", "partition", partitions)
    yield _counter("rekeyed", "Events passed on under a salted key.", tally.rekeyed)
    yield _counter("pointer_letters", "Dead letters that only point at their source record.", tally.pointers)
    yield _counter("delivery_errors", "Batches whose write or commit failed.", tally.delivery_errors)
    bounds = [*map(floatToGoString, LATENCY_BOUNDS), "+Inf"]  # type: ignore[no-untyped-call, unused-ignore]
    yield HistogramMetricFamily(
        f"{PREFIX}latency_seconds",
        "Time from a record's timestamp to the commit of its outcome.",
        buckets=list(zip(bounds, tally.latencies_up_to(), strict=True)),
        sum_value=tally.latency_sum,
    )


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(PREFIX + name, meaning, float(value))


def _counter(name: str, meaning: str, value: int) -> Metric:
    return CounterMetricFamily(PREFIX + name, meaning, value)


def _counters(name: str, meaning: str, label: str, counts: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(PREFIX + name, meaning, labels=[label])
    for which, count in counts.items():
        family.add_metric([str(which)], count)
    return family
