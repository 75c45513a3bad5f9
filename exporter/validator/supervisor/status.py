"""Turns the workers' counts into rates, the API's validator state, and metrics."""

import math
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple, get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from exporter.monitor.facts import ValidatorFacts
from exporter.validator.messages import (
    LABELLED_PARTITIONS,
    LATENCY_BOUNDS,
    ErrorKind,
    WorkerCounts,
    WorkerState,
)
from exporter.validator.supervisor.areas import AreasReloader
from exporter.validator.supervisor.pool import WorkerPool
from exporter.validator.worker.output import WORKER_RULES
from geowatch.api.handover import Handover
from geowatch.api.validator import InputPartition, Layer, RuleCount, ValidatorState, Worker
from geowatch.brokers.consumer import ResetReason
from geowatch.config.rules import RULES
from geowatch.config.validator import ValidatorSettings

PREFIX = "spatial_validator_"
SNAPSHOT_SECONDS = 2
HISTORY_SNAPSHOTS = 121
RATE_SNAPSHOTS = 6
PARTITION_BOUNDS = (0.1, 0.25, 1, 5, 60, 1800)
"""The latency buckets of each partition's histogram. They are few, to limit the number of series."""


class CountsAtTime(NamedTuple):
    at: float
    counts: WorkerCounts
    events_by_worker: dict[int, int]


class CountHistory:
    """Keeps recent snapshots of the counts, to calculate rates."""

    def __init__(self) -> None:
        self._snapshots: deque[CountsAtTime] = deque(maxlen=HISTORY_SNAPSHOTS)

    def record(self, pool: WorkerPool) -> None:
        by_worker = {process.number: process.counts.events for process in pool.workers}
        self._snapshots.append(CountsAtTime(time.monotonic(), pool.counts, by_worker))

    @property
    def recent(self) -> WorkerCounts:
        """What was counted in the window that rates are measured over."""
        return self._snapshots[-1].counts - self._window_start.counts if self._snapshots else WorkerCounts()

    def rate(self, recent_count: int) -> float | None:
        return (
            recent_count / (self._snapshots[-1].at - self._window_start.at)
            if len(self._snapshots) > 1
            else None
        )

    def worker_rate(self, number: int) -> float | None:
        if not self._snapshots or (events := self._snapshots[-1].events_by_worker.get(number)) is None:
            return None
        return self.rate(max(0, events - self._window_start.events_by_worker.get(number, 0)))

    def rates(self) -> tuple[list[float], list[float]]:
        """Return the past rates of all events and of rejected events, oldest first."""
        steps = list(pairwise(self._snapshots))
        return (
            [round((b.counts.events - a.counts.events) / (b.at - a.at), 2) for a, b in steps],
            [round((b.counts.rejected - a.counts.rejected) / (b.at - a.at), 2) for a, b in steps],
        )

    @property
    def _window_start(self) -> CountsAtTime:
        return self._snapshots[-min(RATE_SNAPSHOTS, len(self._snapshots))]


def pause_reason(pool: WorkerPool, reloader: AreasReloader) -> str | None:
    if reloader.refused and not reloader.trusted:
        return reloader.error
    return next((process.error for process in pool.workers if process.state == "paused"), None)


def _pause_rule(pool: WorkerPool) -> str | None:
    return next((process.pause_rule for process in pool.workers if process.state == "paused"), None)


def validator_facts(
    pool: WorkerPool, reloader: AreasReloader, history: CountHistory, handover: Handover | None
) -> ValidatorFacts:
    recent = history.recent
    return ValidatorFacts(
        pause_reason=pause_reason(pool, reloader),
        rule=_pause_rule(pool) or max(recent.rejections, key=recent.rejections.__getitem__, default=None),
        recent_events=recent.events,
        recent_rejected=recent.rejected,
        recent_swapped=recent.swapped,
        lost=pool.counts.lost,
        held_partitions=handover.delayed if handover else (),
        awaited_groups=handover.awaited_groups if handover else (),
    )


def layer_state(reloader: AreasReloader) -> Layer | None:
    version = reloader.version
    if version.source is None and reloader.error is None:
        return None
    return Layer(
        source=version.source.name if version.source else "none",
        areas=len(version.areas or ()),
        age_seconds=time.monotonic() - version.read_at if version.source else 0,
        error=reloader.error,
        refused=reloader.refused,
    )


def validator_state(
    settings: ValidatorSettings,
    pool: WorkerPool,
    reloader: AreasReloader,
    history: CountHistory,
    handover: Handover | None,
) -> ValidatorState:
    total, recent = pool.counts, history.recent
    rates, rejected_rates = history.rates()
    reason = pause_reason(pool, reloader)
    return ValidatorState(
        input_topic=settings.input_topic,
        output_topic=settings.output_topic,
        dlq_topic=settings.dlq_topic,
        group=settings.reading_group,
        shadow=settings.shadow,
        exactly_once=settings.exactly_once,
        rekey=settings.rekey,
        key_resolution=settings.key_resolution,
        handover=handover,
        paused=reason is not None,
        pause_reason=reason,
        pause_rule=_pause_rule(pool),
        valid=total.valid,
        rejected=total.rejected,
        rekeyed=total.rekeyed,
        rate=history.rate(recent.events) if pool.workers else None,
        rejected_share=recent.rejected / recent.events if recent.events else None,
        latency_p50=recent.latency(0.5),
        latency_p99=recent.latency(0.99),
        delivery_errors=total.delivery_errors,
        lost_records=total.lost,
        input_resets=dict(total.resets),
        throttled_seconds=total.throttled_seconds,
        partitions=[_partition(label, total, recent) for label in total.partition_labels],
        rate_history=rates,
        rejected_rate_history=rejected_rates,
        rules=_rules(settings, total, history),
        workers=_workers(pool, history),
        layer=layer_state(reloader),
    )


def _rules(settings: ValidatorSettings, total: WorkerCounts, history: CountHistory) -> list[RuleCount]:
    recent = history.recent
    failed, failed_recently = total.rejections + total.warnings, recent.rejections + recent.warnings
    return [
        RuleCount(
            rule=rule, mode=settings.mode(rule), total=failed[rule], rate=history.rate(failed_recently[rule])
        )
        for rule in (*RULES, *(rule for rule in WORKER_RULES if failed[rule]))
    ]


def _partition(label: int, total: WorkerCounts, recent: WorkerCounts) -> InputPartition:
    latencies, errors = recent.latencies_of(label), total.partition_errors
    return InputPartition(
        partition=label if label < LABELLED_PARTITIONS else None,
        latency_p50=latencies.latency(0.5),
        latency_p99=latencies.latency(0.99),
        rejected=errors[label, "rejected"],
        refused=errors[label, "refused"],
        delivery_errors=errors[label, "delivery"],
        lost=errors[label, "lost"],
    )


def _workers(pool: WorkerPool, history: CountHistory) -> list[Worker]:
    return [
        Worker(
            number=process.number,
            pid=process.pid,
            state=process.state,
            restarts=process.restarts,
            rate=history.worker_rate(process.number),
            error=process.error,
            salted_version=process.salted_version,
        )
        for process in pool.workers
    ]


def validator_metrics(
    settings: ValidatorSettings, pool: WorkerPool, reloader: AreasReloader
) -> Iterator[Metric]:
    counts = pool.counts
    yield from _outcomes(counts)
    yield from partition_metrics(counts)
    yield _counter("restarts", "Restarts of workers that exited or stopped reporting.", pool.restarts)
    states = Counter(process.state for process in pool.workers)
    workers = GaugeMetricFamily(f"{PREFIX}workers", "Worker processes, by state.", labels=["state"])
    for state in get_args(WorkerState):
        workers.add_metric([state], states[state])
    yield workers
    paused = pause_reason(pool, reloader) is not None
    yield _gauge("paused", "1 while the breaker or a refused first layer pauses the validator.", paused)
    yield _gauge("shadow", "1 when outcomes are only counted.", settings.shadow)
    if (layer := layer_state(reloader)) is not None:
        yield _gauge("layer_age_seconds", "Time since the areas in use were read.", layer.age_seconds)
        yield _gauge("layer_areas", "Areas in the layer in use.", layer.areas)
        stale = layer.refused or (reloader.trusted and layer.error is not None)
        yield _gauge("layer_stale", "1 while the last refresh has failed or was refused.", stale)
        yield _gauge("layer_refused", "1 while the guard refuses the areas file.", layer.refused)
        yield _counter("layer_refresh_failures", "Refreshes that failed or were refused.", reloader.failures)


def _outcomes(counts: WorkerCounts) -> Iterator[Metric]:
    """Yield the event counters. Every rule starts at 0, or `increase()` would miss its first failures."""
    outcomes = {"valid": counts.valid, "rejected": counts.rejected}
    rejections = {rule: counts.rejections[rule] for rule in (*RULES, *WORKER_RULES)}
    warnings = {rule: counts.warnings[rule] for rule in RULES}
    partitions = dict(sorted(counts.partition_rejections.items()))
    yield _counters("events", "Events whose outcome is written and committed.", "outcome", outcomes)
    yield _counters("rejections", "Rejected events, by the first rule that failed.", "rule", rejections)
    yield _counters("warnings", "Failures of rules that only warn.", "rule", warnings)
    yield _counters("partition_rejections", "Rejected events, by input partition.", "partition", partitions)
    yield _counter("rekeyed", "Events forwarded with a salted key.", counts.rekeyed)
    yield _counter("pointer_letters", "Dead letters that only point at their source record.", counts.pointers)
    yield _counter(
        "delivery_errors",
        "Batches with a failed or refused write, or a failed commit.",
        counts.delivery_errors,
    )
    yield _counter("lost_records", "Input records that were deleted before they were read.", counts.lost)
    resets = {reason: counts.resets[reason] for reason in get_args(ResetReason)}
    yield _counters("input_resets", "Times that reading could not go on at the commit.", "reason", resets)
    yield _counter(
        "throttled_seconds", "Time that Kafka delayed the workers for a quota.", counts.throttled_seconds
    )
    yield HistogramMetricFamily(
        f"{PREFIX}latency_seconds",
        "Time from a record's timestamp to the commit of its outcome.",
        buckets=_buckets(counts, LATENCY_BOUNDS),
        sum_value=counts.latency_sum,
    )


def partition_metrics(counts: WorkerCounts) -> Iterator[Metric]:
    together = f"Partitions from {LABELLED_PARTITIONS} on share the label `other`."
    latency = HistogramMetricFamily(
        f"{PREFIX}partition_latency_seconds",
        f"The latency by input partition. {together}",
        labels=["partition"],
    )
    errors = CounterMetricFamily(
        f"{PREFIX}partition_errors",
        "By input partition: events `rejected`, those of them that the output `refused`, batches whose "
        f"`delivery` failed, and records `lost` unread. {together}",
        labels=["partition", "kind"],
    )
    for label in counts.partition_labels:
        name, own = str(label) if label < LABELLED_PARTITIONS else "other", counts.latencies_of(label)
        latency.add_metric([name], _buckets(own, PARTITION_BOUNDS), own.latency_sum)
        for kind in get_args(ErrorKind):
            errors.add_metric([name, kind], counts.partition_errors[label, kind])
    yield from (latency, errors)


def _buckets(counts: WorkerCounts, bounds: tuple[float, ...]) -> list[tuple[str, float]]:
    up_to = dict(zip((*LATENCY_BOUNDS, math.inf), counts.latencies_up_to(), strict=True))
    return [(floatToGoString(bound), up_to[bound]) for bound in (*bounds, math.inf)]  # type: ignore[no-untyped-call, unused-ignore]


def _gauge(name: str, documentation: str, value: float) -> Metric:
    return GaugeMetricFamily(PREFIX + name, documentation, float(value))


def _counter(name: str, documentation: str, value: float) -> Metric:
    return CounterMetricFamily(PREFIX + name, documentation, value)


def _counters(name: str, documentation: str, label: str, by_label: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(PREFIX + name, documentation, labels=[label])
    for value, count in by_label.items():
        family.add_metric([str(value)], count)
    return family
