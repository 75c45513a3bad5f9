"""Judges the validator's part of the pipeline: its breaker, rejections, lost records and handovers."""

import logging

from exporter.monitor.facts import ValidatorFacts
from geowatch.analysis.lag.retention import LOSS_REPORTED_FOR
from geowatch.analysis.lag.summary import name_partitions
from geowatch.api.state import Level, Pipeline
from geowatch.config.daemon import Config
from geowatch.config.monitor import MonitorSettings
from geowatch.text import counted, printable

log = logging.getLogger(__name__)

FEWEST_REJECTED = 20
"""Fewer recent rejections than this raise no alarm, whatever their share is."""


class PipelineTracker:
    def __init__(self) -> None:
        self._lost = self._recently_lost = 0
        self._lost_at = 0.0
        self._finding: tuple[Level, str | None] = ("ok", None)

    def update(self, now: float, config: Config, facts: ValidatorFacts | None) -> Pipeline | None:
        settings = config.validator
        if settings is None or facts is None:
            return None
        if now - self._lost_at > LOSS_REPORTED_FOR * config.monitor.stall_after:
            self._recently_lost = 0
        if facts.lost > self._lost:
            self._recently_lost, self._lost_at = self._recently_lost + facts.lost - self._lost, now
        self._lost = facts.lost
        share = facts.recent_rejected / facts.recent_events if facts.recent_events else None
        level, cause, summary = self._judge(facts, share or 0, config.monitor, settings.shadow)
        if (level, cause) != self._finding:
            self._finding = level, cause
            log.info("pipeline changed", extra={"severity": level, "cause": cause, "summary": summary})
        return Pipeline(
            level=level,
            cause=cause,
            summary=summary,
            input_topic=settings.input_topic,
            output_topic=settings.output_topic,
            group=settings.reading_group,
            paused=facts.pause_reason is not None,
            rejected_share=share,
            rule=facts.rule,
            recently_lost=self._recently_lost,
            held_partitions=list(facts.held_partitions),
            awaited_groups=list(facts.awaited_groups),
        )

    def _judge(
        self, facts: ValidatorFacts, share: float, settings: MonitorSettings, shadow: bool
    ) -> tuple[Level, str | None, str]:
        if facts.pause_reason is not None:
            return "critical", "breaker", describe_pause(facts)
        rule = f", most of them by {facts.rule}" if facts.rule else ""
        if not shadow and facts.recent_rejected >= FEWEST_REJECTED:
            swapped = " Their axes look swapped." if 2 * facts.recent_swapped > facts.recent_rejected else ""
            summary = (
                f"The validator rejects {share:.0%} of events{rule}.{swapped} `geowatch dlq list` shows them."
            )
            if share >= settings.rejections_critical:
                return "critical", "rejections", summary
            if share >= settings.rejections_warning:
                return "warning", "rejections", summary
        if self._recently_lost:
            lost = f"Retention deleted {counted(self._recently_lost, 'record')} of the input"
            return "warning", "records_lost", f"{lost} before the validator read them."
        if facts.held_partitions:
            return "ok", "handover", describe_handover(facts)
        if not facts.recent_events:
            return "ok", None, "The validator has had no recent events."
        if shadow:
            return "ok", None, f"The validator runs in shadow mode, and would reject {share:.1%} of events."
        return "ok", None, f"The validator passes {1 - share:.1%} of events."


def describe_pause(facts: ValidatorFacts) -> str:
    reason = printable(facts.pause_reason or "", 500)
    rule = f" The rule is {facts.rule}." if facts.rule and facts.rule not in reason else ""
    return f"The validator is paused. {reason}{rule}"


def describe_handover(facts: ValidatorFacts) -> str:
    held = f"An ordered handover holds input {name_partitions(facts.held_partitions)}"
    if groups := printable(", ".join(facts.awaited_groups), 250):
        return f"{held} until the old records are read by {groups}. Nothing needs to be done."
    return f"{held}, and releases the records as fast as the consumers read. Nothing needs to be done."
