import json
import logging

from exporter.runtime.logs import FORGET_AFTER, LineFormatter, RepeatFilter


def record(message="broker down", at=0.0, level=logging.ERROR, **extra):
    fields = {"msg": message, "levelno": level, "levelname": logging.getLevelName(level), "name": "exporter"}
    return logging.makeLogRecord({**fields, "created": at, **extra})


def test_an_error_every_five_seconds_for_a_day_is_logged_a_dozen_times_with_counts():
    repeats = RepeatFilter()
    told = [r for at in range(0, 86_400, 5) if repeats.filter(r := record(f"no answer in {at} ms", at))]
    assert [r.created for r in told[:4]] == [0, 60, 180, 420]
    assert told[1].repeats == 11
    assert len(told) <= 12


def test_new_errors_forgotten_errors_and_responses_to_a_user_are_logged():
    repeats = RepeatFilter()
    assert repeats.filter(record())
    assert not repeats.filter(record(at=1))
    assert repeats.filter(record("login failed", at=2))
    assert repeats.filter(record(at=3, always=True))
    assert repeats.filter(record(at=4, level=logging.INFO))
    assert repeats.filter(record(at=FORGET_AFTER + 2))


def test_a_journald_line_has_a_priority_and_cannot_be_forged():
    line = LineFormatter("logfmt", journal=True).format(record("bad\n<0>forged \x1b[2J", topic="a.b"))
    assert line == r'<3>level=error logger=exporter msg="bad\n<0>forged \u001b[2J" topic=a.b'


def test_a_json_line_holds_the_time_and_the_fields():
    line = LineFormatter("json", journal=False).format(record(who="ops"))
    assert json.loads(line) == {
        "time": "1970-01-01T00:00:00.000+00:00",
        "level": "error",
        "logger": "exporter",
        "msg": "broker down",
        "who": "ops",
    }
