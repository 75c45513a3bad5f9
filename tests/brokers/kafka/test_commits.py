"""Decoding commits: the array path gives what the row-by-row path does, in each version of the reply."""

from hypothesis import given
from hypothesis import strategies as st

from geowatch.brokers.arrays import from_arrays
from geowatch.brokers.kafka.protocol.commits import CommitMetadataCall, OffsetFetchCall
from geowatch.brokers.kafka.protocol.wire import Encoder, WireDecoder

METADATA = st.sampled_from(["", "a", "b", "é" * 100])
ROW = st.tuples(st.integers(-1, 2**62), METADATA, st.sampled_from([0, 0, 0, 29]))
UNIFORM_ROWS = st.builds(
    lambda offsets, metadata: [(offset, metadata, 0) for offset in offsets],
    st.lists(st.integers(-1, 2**62), max_size=6),
    METADATA,
)
TOPICS = st.dictionaries(st.sampled_from(["a", "b", "other"]), UNIFORM_ROWS | st.lists(ROW, max_size=6))


def reply_with(topics, version):
    out = Encoder(flexible=version == 8).row("i", 0)
    if version == 8:
        out.count(1).text("g")
    out.count(len(topics))
    for topic, rows in topics.items():
        out.text(topic).count(len(rows))
        for number, (offset, metadata, error) in enumerate(rows):
            out.row("iq", number, offset)
            if version == 8:
                out.row("i", -1)
            out.text(metadata).row("h", error).end_struct()
        out.end_struct()
    return WireDecoder(bytes(out.row("h", 0).end_struct().data), flexible=out.flexible)


@given(TOPICS, st.sampled_from([4, 8]))
def test_both_paths_decode_the_wanted_commits(topics, version):
    rows = {(topic, n): row for topic in topics.keys() - {"other"} for n, row in enumerate(topics[topic])}
    for call in (OffsetFetchCall, CommitMetadataCall):
        found = call({"g": {"a", "b"}}).decode(reply_with(topics, version), version)["g"]
        assert from_arrays(found.topics) == {at: (row[0], row[0]) for at, row in rows.items() if row[0] >= 0}
        assert found.errors == {row[2] for row in rows.values()} - {0}
    metadata = {(topic, n): text for topic, texts in found.metadata.items() for n, text in texts.items()}
    assert metadata == {at: row[1] for at, row in rows.items()}
