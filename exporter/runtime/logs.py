"""Logs one line per event, in logfmt or JSON, and limits repeated warnings.

Fields come from `extra=`: `log.info("plan applied", extra={"who": name})`. A warning in response to
a user's action sets `"always": True`, so that it is never dropped as a repeat.
"""

import json
import logging
import os
import re
import sys
from collections import OrderedDict
from dataclasses import dataclass
from datetime import UTC, datetime

from geowatch.text import printable

FIRST_INTERVAL = 60.0
FORGET_AFTER = 900.0
_MAX_TRACKED = 1000
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "always"}
_PRIORITIES = {"DEBUG": 7, "INFO": 6, "WARNING": 4, "ERROR": 3, "CRITICAL": 2}
_BARE = re.compile(r"[\w.:/@+-]+")
_NUMBER = re.compile(r"\b\d+(\.\d+)?\b")


@dataclass
class _Repeat:
    last_seen: float
    muted_until: float
    interval: float = FIRST_INTERVAL
    dropped: int = 0


class RepeatFilter(logging.Filter):
    """Logs a repeated warning again after 1, 2, 4, ... minutes, with the number of repeats dropped."""

    def __init__(self) -> None:
        super().__init__()
        self._repeats: OrderedDict[tuple[str, str], _Repeat] = OrderedDict()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or getattr(record, "always", False):
            return True
        now = record.created
        key = (record.name, _NUMBER.sub("#", f"{record.getMessage()} {_extras(record)}"))
        repeat = self._repeats.pop(key, None)
        if repeat is None or now - repeat.last_seen > FORGET_AFTER:
            self._repeats[key] = _Repeat(now, now + FIRST_INTERVAL)
            if len(self._repeats) > _MAX_TRACKED:
                self._repeats.popitem(last=False)
            return True
        self._repeats[key] = repeat
        repeat.last_seen = now
        if now < repeat.muted_until:
            repeat.dropped += 1
            return False
        record.repeats, repeat.dropped = repeat.dropped, 0
        repeat.interval *= 2
        repeat.muted_until = now + repeat.interval
        return True


def _extras(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if name not in _STANDARD}


class LineFormatter(logging.Formatter):
    """Formats a record as one line. For journald, it adds the priority and omits the time."""

    def __init__(self, style: str, journal: bool) -> None:
        super().__init__()
        self._json = style == "json"
        self._journal = journal

    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, object] = {}
        if not self._journal:
            fields["time"] = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields |= {"level": record.levelname.lower(), "logger": record.name, "msg": record.getMessage()}
        fields |= _extras(record)
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._json:
            line = json.dumps(fields, default=str)
        else:
            line = " ".join(f"{name}={_quoted(str(value))}" for name, value in fields.items())
        return f"<{_PRIORITIES.get(record.levelname, 6)}>{line}" if self._journal else line


def _quoted(value: str) -> str:
    return value if _BARE.fullmatch(value) else printable(json.dumps(value, ensure_ascii=False))


def _under_journald() -> bool:
    stream = os.fstat(2)
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def configure_logs(level: str = "info", style: str = "logfmt") -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(LineFormatter(style, _under_journald()))
    handler.addFilter(RepeatFilter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    for package in ("exporter", "geowatch"):
        logging.getLogger(package).setLevel(level.upper())
    # These libraries log raw traffic, including logins and request headers. Their failures are
    # still logged, as geowatch errors.
    for library in ("aiokafka", "aiohttp.server"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
