"""One line an event, in logfmt or JSON, and no complaint repeated without end.

Fields come from `extra=`: `log.info("plan applied", extra={"who": name})`. A complaint that
answers a person's act carries `"always": True`, and is never dropped as a repeat.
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

FIRST_SILENCE = 60.0
FORGET_AFTER = 900.0
_REMEMBERED = 1000
_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "always"}
_PRIORITIES = {"DEBUG": 7, "INFO": 6, "WARNING": 4, "ERROR": 3, "CRITICAL": 2}
_BARE = re.compile(r"[\w.:/@+-]+")
_NUMBER = re.compile(r"\b\d+(\.\d+)?\b")


@dataclass
class _Complaint:
    seen: float
    silent_until: float
    silence: float = FIRST_SILENCE
    dropped: int = 0


class RepeatFilter(logging.Filter):
    """Lets a warning through, then again after 1, 2, 4, ... minutes, with a count of those dropped."""

    def __init__(self) -> None:
        super().__init__()
        self._complaints: OrderedDict[tuple[str, str], _Complaint] = OrderedDict()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or getattr(record, "always", False):
            return True
        now = record.created
        key = (record.name, _NUMBER.sub("#", f"{record.getMessage()} {_extras(record)}"))
        complaint = self._complaints.pop(key, None)
        if complaint is None or now - complaint.seen > FORGET_AFTER:
            self._complaints[key] = _Complaint(now, now + FIRST_SILENCE)
            if len(self._complaints) > _REMEMBERED:
                self._complaints.popitem(last=False)
            return True
        self._complaints[key] = complaint
        complaint.seen = now
        if now < complaint.silent_until:
            complaint.dropped += 1
            return False
        record.repeats, complaint.dropped = complaint.dropped, 0
        complaint.silence *= 2
        complaint.silent_until = now + complaint.silence
        return True


def _extras(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if name not in _STANDARD}


class LineFormatter(logging.Formatter):
    """Under journald a line starts with its priority and has no time, which the journal adds."""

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
    for ours in ("exporter", "geowatch"):
        logging.getLogger(ours).setLevel(level.upper())
    # These quote what crosses the wire, logins and request headers included. Their failures reach
    # the log through our own errors.
    for library in ("aiokafka", "aiohttp.server"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
