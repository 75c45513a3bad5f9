"""Findings as text for a terminal."""

from collections import Counter
from collections.abc import Sequence

from geowatch.brokers import Finding
from geowatch.text import counted, printable

_ORDER = ("ok", "warning", "failure")
_INDENT = " " * 9


def exit_code(findings: Sequence[Finding]) -> int:
    return int(any(finding.level == "failure" for finding in findings))


def report(findings: Sequence[Finding]) -> str:
    """Failures come last, next to the prompt. A fix has a line to itself, so that it can be copied."""
    merged = sorted(_merged(findings), key=lambda same: _ORDER.index(same[0].level))
    lines = []
    for first, *rest in merged:
        lines.append(f"{first.level:<{len(_INDENT)}}{first.subject}: {first.message}")
        lines += [f"{_INDENT}  {finding.message}" for finding in rest]
        if first.fix:
            lines.append(f"{_INDENT}fix: {first.fix}")
    levels = Counter(same[0].level for same in merged)
    verdict = "Not ready" if levels["failure"] else "Ready"
    tally = f"{counted(levels['failure'], 'failure')}, {counted(levels['warning'], 'warning')}"
    return "\n".join([*map(printable, lines), "", f"{verdict}: {tally}."])


def _merged(findings: Sequence[Finding]) -> list[list[Finding]]:
    """Those with one subject and one fix stand together, the worst first."""
    together: dict[tuple[str, str | None, bool], list[Finding]] = {}
    for finding in dict.fromkeys(findings):
        together.setdefault((finding.subject, finding.fix, finding.level == "ok"), []).append(finding)
    return [sorted(same, key=lambda finding: -_ORDER.index(finding.level)) for same in together.values()]
