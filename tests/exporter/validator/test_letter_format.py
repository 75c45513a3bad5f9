"""Letters outlive the release that wrote them. The sample is frozen: a new format gets a new file."""

import json
from pathlib import Path

import pytest

from exporter.deadletters.letter import DeadLetter
from geowatch.brokers import Partition, Record
from geowatch.deadletters import writing
from tests.support.machine import ROOT

FROZEN = json.loads(Path(__file__).with_name("letters-format-1.json").read_text())
OWN = [("trace", b"a1"), ("rule", b"night")]
EVENT = Record(17, 1735689600000, b"872a100d2ffffff", b'{"event_id": "e1"}', [*OWN, ("retry_count", b"1")])


def stored(kind):
    sample = FROZEN[kind]
    headers = [(name, value.encode()) for name, value in sample["headers"]]
    return Record(0, 1735689700000, sample["key"].encode(), sample["value"].encode(), headers)


@pytest.mark.parametrize(("kind", "own"), [("whole", OWN), ("pointer", [])])
def test_a_letter_of_format_1_is_understood(kind, own):
    letter = DeadLetter.of(Partition("dlq", 0), stored(kind))
    assert letter.why == ("geowatch", "STR_SCHEMA_001", "ts is missing", "raw", 3, 17)
    assert (letter.pointer, letter.event_ms) == (kind == "pointer", EVENT.timestamp_ms)
    assert writing.event_headers(letter.record.headers) == own
    assert writing.retry_count(letter.record.headers) == 1


@pytest.mark.parametrize(("kind", "make"), [("whole", writing.letter), ("pointer", writing.pointer)])
def test_today_s_letters_are_of_format_1(kind, make, monkeypatch):
    monkeypatch.setattr(writing, "CONSUMER_VERSION", "geowatch/0.1.0")
    made, frozen = (
        make(EVENT, writing.SourcePosition("raw", 3, "17"), "STR_SCHEMA_001", "ts is missing"),
        stored(kind),
    )
    assert (made.key, made.value, made.headers) == (frozen.key, frozen.value, frozen.headers)


def test_the_manual_names_every_header():
    page = (ROOT / "docs" / "validator.md").read_text()
    assert [name for name in writing.OWN_HEADERS if f"`{name}`" not in page] == []
