"""The dead-letter filter, as it is typed: `rule:STR_AOI_001 since:15m key:CELL some words`."""

import re
from datetime import datetime, timedelta

from pydantic import ValidationError

from geowatch.api.deadletters import Filter
from geowatch.errors import BadInput
from geowatch.text import parse_moment

HINT = "rule:STR_AOI_001  since:15m  until:03:00  key:CELL  or any text"

_TERM = re.compile(r'(?<!\S)(rule|since|until|key):(?:"((?:[^"\\]|\\.)*)"|(\S*))')
_CLOCK = re.compile(r"\d\d:\d\d(:\d\d)?")


def parse_filter(text: str, now: datetime) -> Filter:
    fields: dict[str, object] = {"text": _TERM.sub("", text).strip() or None}
    for name, quoted, bare in _TERM.findall(text):
        value = re.sub(r"\\(.)", r"\1", quoted) or bare
        if not value or name in fields:
            raise BadInput(f"Give {name}: one value, as in: {HINT}.")
        fields[name] = _time(value, now) if name in ("since", "until") else value
    try:
        return Filter.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"The filter cannot be used: {first['msg']}.") from None


def with_rule(text: str, rule: str | None) -> str:
    """The same filter for another rule, or for all."""
    rest = _TERM.sub(lambda term: "" if term[1] == "rule" else term[0], text).strip()
    if rule is None:
        return rest
    escaped = re.sub(r'(["\\])', r"\\\1", rule)
    return (f"rule:{rule} {rest}" if re.fullmatch(r'[^\s"]+', rule) else f'rule:"{escaped}" {rest}').strip()


def _time(value: str, now: datetime) -> datetime:
    """A bare time of day is its last occurrence."""
    if not _CLOCK.fullmatch(value):
        return parse_moment(value, now)
    today = parse_moment(f"{now:%Y-%m-%d}T{value}", now)
    return today if today <= now else today - timedelta(days=1)
