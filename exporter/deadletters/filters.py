"""Which letters a caller means."""

import json
import math
import re
from datetime import UTC, datetime, timedelta

from exporter.deadletters.letter import DeadLetter
from exporter.http.route import Caller
from geowatch.api.deadletters import Filter
from geowatch.errors import BadInput
from geowatch.text import printable

_EPOCH = datetime.fromtimestamp(0, UTC)
_SALT = re.compile(r"[:#][0-9]+")


class Sieve:
    def __init__(self, wanted: Filter, caller: Caller) -> None:
        if wanted.key is not None or wanted.text:
            # A count of matches would give the content away, one guess at a time.
            caller.require("payloads")
        if wanted.since and wanted.until and wanted.since >= wanted.until:
            raise BadInput("since must be earlier than until.")
        self._rule, self._key = wanted.rule, wanted.key
        self.since_ms, self.until_ms = _milliseconds(wanted.since), _milliseconds(wanted.until)
        # In JSON the text may stand as typed or escaped.
        spellings = (wanted.text, json.dumps(wanted.text)[1:-1]) if wanted.text else ()
        self._needles = {spelling.casefold() for spelling in spellings}
        self._timed = bool(wanted.since or wanted.until)
        self.narrows = self._timed or bool(self._needles) or self._rule is not None or self._key is not None

    def passes(self, letter: DeadLetter) -> bool:
        return (
            (self._rule is None or self._has_rule(letter, self._rule))
            and (not self._timed or self._in_time(letter.timestamp_ms))
            and (self._key is None or _is_key(letter.record.key, self._key))
            and (not self._needles or self._has_text(letter))
        )

    def _has_rule(self, letter: DeadLetter, rule: str) -> bool:
        """An exception may be named with its package."""
        return letter.rule == rule or (letter.why.writer != "geowatch" and rule.endswith("." + letter.rule))

    def _in_time(self, timestamp_ms: int | None) -> bool:
        since = -math.inf if self.since_ms is None else self.since_ms
        until = math.inf if self.until_ms is None else self.until_ms
        return timestamp_ms is not None and since <= timestamp_ms < until

    def _has_text(self, letter: DeadLetter) -> bool:
        record = letter.record
        parts = (record.key, record.value, *(value for _, value in record.headers))
        text = b"\0".join(filter(None, parts)).decode(errors="replace").casefold()
        return any(needle in text for needle in self._needles)


def _is_key(key: bytes | None, wanted: str) -> bool:
    """A binary key is asked for as it is shown."""
    if key is None or len(key) > 4 * len(wanted) + 8:
        return False
    shown = printable(key)
    salted = shown.startswith(wanted) and _SALT.fullmatch(shown, len(wanted)) is not None
    return salted or wanted in (shown, key.decode(errors="replace"))


def _milliseconds(time: datetime | None) -> int | None:
    return None if time is None else (time - _EPOCH) // timedelta(milliseconds=1)
