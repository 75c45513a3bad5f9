"""The validator's metrics, summed over this daemon's workers, past and present."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from exporter.validator.crew import Crew
from exporter.validator.layer import LayerKeeper
from exporter.validator.messages import State
from exporter.validator.refusals import REFUSED
from exporter.validator.settings import ValidatorSettings
from exporter.validator.status import layer_state, pause_reason
from exporter.validator.tally import LATENCY_BOUNDS, Tally
from geowatch.validation.rules import RULES

PREFIX = "spatial_validator_"


def validator_metrics(settings: ValidatorSettings, crew: Crew, keeper: LayerKeeper) -> Iterator[Metric]:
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


def _outcomes(tally: Tally) -> Iterator[Metric]:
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
