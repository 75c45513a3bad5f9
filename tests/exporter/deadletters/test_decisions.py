"""Tests the dead-letter code that needs no broker."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from exporter.deadletters.browse import display
from exporter.deadletters.browse.summary import MAX_RULES, CountedLetter, summarise
from exporter.deadletters.letter import DeadLetter, LetterId
from exporter.deadletters.replay import ledger
from exporter.deadletters.replay.sender import MAX_BATCH, Throttle
from geowatch.brokers import Partition, Record
from geowatch.config.validator import DeadLetterSettings
from geowatch.deadletters.reading import WITHOUT_CONTENT, explain
from tests.support.letters import connect_headers, spring_headers

documents = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


@given(documents)
def test_pretty_json_means_the_same(document):
    shown = display.format_payload(json.dumps(document).encode())
    assert (shown.format, json.loads(shown.text)) == ("json", document)


def test_pretty_json_keeps_numbers_and_repeated_names_as_written():
    shown = display.format_payload(
        b'\xef\xbb\xbf{"a":1.10,"a":[[1e2,-3],[]],"b":123456789012345678901234567890}'
    )
    assert shown.text.splitlines() == [
        *("{", '  "a": 1.10,', '  "a": [', "    [1e2, -3],", "    []", "  ],"),
        *('  "b": 123456789012345678901234567890', "}"),
    ]


@pytest.mark.parametrize(
    ("value", "form"),
    [
        (b"[" * 200 + b"0," * 400_000 + b"0" + b"]" * 200, "json"),
        (b"[" * 500_000, "text"),
        ("é".encode() * 500_000 + b"!", "text"),
        (b'"' + b"\\n" * 500_000 + b'"', "json"),
        (bytes(range(256)) * 4000, "hex"),
    ],
    ids=["deep and wide", "unclosed", "two-byte text", "one long string", "binary"],
)
def test_a_large_payload_is_cut_short(value, form):
    shown = display.format_payload(value)
    assert (shown.format, shown.truncated) == (form, True)
    assert 1000 < len(shown.text) <= display.MAX_CHARS


@given(
    st.lists(
        st.tuples(st.sampled_from([*sorted(WITHOUT_CONTENT), "reason", "\udcff"]), st.none() | st.binary())
    ),
    st.none() | st.binary(),
    st.none() | st.integers(),
)
def test_any_record_can_be_shown(headers, value, timestamp):
    letter = DeadLetter.of(Partition("dlq", 0), Record(0, timestamp, value, value, headers))
    line = display.listed(letter, 0, None, content=True)
    for reply in (display.detailed(letter, line, content=True), display.exported(letter.record, line)):
        assert json.loads(reply.model_dump_json())["size"] == len(value or b"")
    assert len(letter.identity.digest) == 16


def test_the_tool_that_wrote_last_explains_the_letter():
    assert explain([*spring_headers("a"), *connect_headers("b")]).topic == "b"
    assert explain([*connect_headers("b"), *spring_headers("a"), ("retry_count", b"1")]).topic == "a"
    assert explain([("kafka_dlt-original-partition", b"7")]).partition is None


def test_the_throttle_halves_while_lag_grows_and_recovers_when_it_stops():
    throttle, rates = Throttle(limit=1000, tolerance=100), []
    for lag in (50_000, 50_050, 50_500, 51_000, 50_900, 50_000, 49_000, 49_000):
        throttle.observe({"group": lag})
        rates.append(round(throttle.rate))
    assert rates == [1000, 1000, 500, 250, 375, 562, 844, 1000]
    assert (Throttle(1e6, 0).batch_size, Throttle(0.1, 0).batch_size) == (MAX_BATCH, 1)


def test_letter_ids_are_kept_across_merges(monkeypatch):
    monkeypatch.setattr(ledger, "_MAX_UNSORTED", 7)
    held, identities = ledger.LetterIdSet(), [LetterId("raw", 0, str(number), "d") for number in range(200)]
    for identity in identities[::2]:
        held.add(identity)
    assert [identity in held for identity in identities] == [True, False] * 100


def test_the_summary_bounds_its_rules_and_places_odd_times():
    partition, now = Partition("dlq", 0), 1_800_000_000
    seen = [CountedLetter(partition, 0, now * 1000, f"rule {number}") for number in range(100)]
    seen += [CountedLetter(partition, 0, time, "odd") for time in (None, 0, now * 2000)]
    odd, *_, other = rules = summarise("dlq", 103, seen, now).rules
    assert (len(rules), sum(rule.total for rule in rules), other.rule) == (MAX_RULES + 1, 103, "(other)")
    assert (odd.total, odd.counts[0], odd.counts[-1]) == (3, 1, 1)


@pytest.mark.parametrize(
    "topics",
    [
        [{"topic": "a", "retry_topic": "a"}],
        [{"topic": "a"}, {"topic": "a"}],
        [{"topic": "a", "sources": ["geowatch.replayed"]}],
    ],
)
def test_settings_that_would_loop_or_clash_are_refused(topics):
    with pytest.raises(ValidationError):
        DeadLetterSettings(topics=topics)
