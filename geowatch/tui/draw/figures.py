"""Formats numbers and times as spans. An unknown value shows as a question mark, never as zero."""

from collections.abc import Callable
from datetime import UTC, datetime

from geowatch.api.state import SKEWED_CV, Level
from geowatch.text import compact, duration
from geowatch.tui.draw.lines import Line, Span

UNKNOWN = Span("?", "muted")

HEALTHY_CV = 0.3
LEVEL_STYLES: dict[Level, str] = {"critical": "bad", "warning": "warn", "unknown": "muted", "ok": "calm"}


def figure(value: float | None, formatter: Callable[[float], str] = compact, style: str = "") -> Span:
    return UNKNOWN if value is None else Span(formatter(value), style)


def words(text: str | None, style: str = "") -> Span:
    return UNKNOWN if text is None else Span(text, style)


def per_second(rate: float) -> str:
    return f"{compact(rate)}/s"


def percent(share: float) -> str:
    if 0 < share < 0.0005:
        return "<0.1%"
    return f"{share:.1%}" if 0 < share < 0.0995 or 0.995 <= share < 0.9995 else f"{share:.0%}"


def times(ratio: float) -> str:
    return f"{ratio:.1f}×" if ratio < 99 else f"{ratio:.0f}×"


def hundredths(value: float) -> str:
    return f"{value:.2f}"


def latency(seconds: float) -> str:
    if seconds < 1:
        return f"{compact(seconds * 1000)} ms"
    return f"{seconds:.1f} s" if seconds < 10 else duration(seconds)


def skew_style(cv: float | None) -> str:
    return "" if cv is None else "good" if cv < HEALTHY_CV else "warn" if cv <= SKEWED_CV else "bad"


def skew(cv: float | None) -> Span:
    return figure(cv, hundredths, skew_style(cv))


def timestamp(when: datetime | None, now: datetime) -> Span:
    """Format a time in UTC. The date shows only if it is not today."""
    if when is None:
        return UNKNOWN
    when = when.astimezone(UTC)
    if when.date() == now.date():
        return Span(f"{when:%H:%M:%S}")
    return Span(f"{when:%m-%d %H:%M}" if when.year == now.year else f"{when:%Y-%m-%d}")


def labelled(label: str, *value: Span) -> Line:
    return [Span(f"{label} ", "muted"), *value]


def badge(text: str, style: str) -> Span:
    return Span(f" {text} ", f"{style} bold reverse")
